"""Speed and memory, beside the alternatives. docs/performance.md has the results."""

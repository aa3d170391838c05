"""Jobs for many workers: running tasks, cutting a source into tasks, and the two-pass shuffle."""

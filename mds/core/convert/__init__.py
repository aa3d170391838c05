"""Values of Python, pandas and Arrow as columns. Nothing here reads a file."""

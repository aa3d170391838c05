"""Row orders, splits and cursors. This layer sees row numbers, never data."""

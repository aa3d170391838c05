"""Sets as Arrow data."""

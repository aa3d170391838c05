"""Orders, splits and packing plans. This layer sees row numbers, never data."""

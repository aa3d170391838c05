"""Values of Python, NumPy, pandas, polars and Arrow as arrays, with nothing lost.

`Ragged` and `Field` are built on this package, so it gives ragged rows as plain offsets.
"""

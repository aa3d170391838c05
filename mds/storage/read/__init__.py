"""Reading rows from checked blocks, for any format."""

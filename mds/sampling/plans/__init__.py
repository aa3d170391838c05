"""The plan of a `Feed`, on row numbers alone. Saved states rest on it: see `state.VERSION`."""

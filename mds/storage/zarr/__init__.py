"""The Zarr layout, as spec/zarr.md defines it."""

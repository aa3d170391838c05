"""The `.mds` file, as spec/binary.md defines it."""

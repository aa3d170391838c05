"""The data model and its rules. Nothing here does I/O."""

"""URLs, through fsspec. Only calls that every driver has are used, and no name is a pattern."""

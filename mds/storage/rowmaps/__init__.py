"""Row maps: for each column, which rows of which files. A version or a view is one."""

"""One image or audio file: its sizes from its header, and its content by a library's decoder."""

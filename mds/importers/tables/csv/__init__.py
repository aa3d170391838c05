"""CSV and TSV: from text to cells, and from cells to columns of one type each."""

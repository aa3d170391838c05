"""Rows out of stored blocks, checked, whichever format holds them."""

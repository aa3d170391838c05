"""Whole tables in memory as sources: which columns become which fields, masks and classes."""

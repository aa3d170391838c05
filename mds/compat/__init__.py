"""The orders of earlier releases, which only a stored state selects."""

"""`Feed`: from its options to a plan, and from the plan's rows to batches."""

"""The rules by which sets merge: first their schemas, then their rows."""

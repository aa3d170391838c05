"""Scripts that `test_trainers.py` runs in two processes each. They take a shared folder."""

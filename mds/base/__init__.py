"""What every layer needs, and what knows nothing of sets: errors, arguments, progress, threads."""

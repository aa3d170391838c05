"""Jobs that many workers share: running tasks, cutting sources up, and the two-pass shuffle."""

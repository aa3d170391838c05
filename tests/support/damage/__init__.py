"""Ways to break files and jobs: flipped bits, forgeries, faults, interrupts and rivals."""

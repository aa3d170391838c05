"""What a set holds, in figures, words and pictures."""

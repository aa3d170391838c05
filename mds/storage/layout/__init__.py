"""What all formats share about how a set is laid out as blocks of bytes."""

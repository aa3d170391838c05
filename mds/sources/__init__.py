"""The one interface that carries all data, and the sources that need no I/O."""

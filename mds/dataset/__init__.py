"""The classes and functions that users hold: thin, and shared by sets in memory and on disk."""

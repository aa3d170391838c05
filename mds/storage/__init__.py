"""Storing sets in files and stores. This layer works on sources, not on the public classes."""

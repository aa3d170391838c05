"""Tests that need torch or Keras."""

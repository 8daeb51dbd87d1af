"""Exports that run without TensorFlow: one file that takes pixels, and a card beside it."""

"""Drawn scenes, for the demo and the studies."""

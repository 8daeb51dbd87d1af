"""A run folder, and what can be done with the model in it."""

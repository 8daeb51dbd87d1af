"""Features that are computed or converted once, and then memory-mapped."""

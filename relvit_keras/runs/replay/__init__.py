"""A classifier's forward pass, kept so that `relvit predict` can run it with no backend."""

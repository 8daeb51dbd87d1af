"""From rows to the batches that `fit` reads."""

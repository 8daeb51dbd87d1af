"""From a Keras model to a checked SavedModel."""

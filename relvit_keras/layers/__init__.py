"""Layers that can be used in any Keras model."""

from relvit_keras.layers.dictionary import ConceptFeatureDictionary

__all__ = ["ConceptFeatureDictionary"]

"""Layers that can be used in any Keras model."""

from relvit_keras.layers.belief import LoopyBeliefPropagation
from relvit_keras.layers.capsule import LinguisticRoutingCapsule
from relvit_keras.layers.dictionary import ConceptFeatureDictionary
from relvit_keras.layers.fusion import WordFusion, WordFusionCapsule

__all__ = [
    "ConceptFeatureDictionary",
    "LinguisticRoutingCapsule",
    "LoopyBeliefPropagation",
    "WordFusion",
    "WordFusionCapsule",
]

"""Task models, and the wrappers that change how they train."""

import relvit_keras.models.pvt  # noqa: F401  Importing a class registers it with Keras.
from relvit_keras.models.classifier import InteractionClassifier
from relvit_keras.models.lr_capsule import LRCapsule
from relvit_keras.models.mcan import MCAN, RoutedMCAN
from relvit_keras.models.relvit import RelViT
from relvit_keras.models.rubi import RUBi

__all__ = ["MCAN", "InteractionClassifier", "LRCapsule", "RUBi", "RelViT", "RoutedMCAN"]

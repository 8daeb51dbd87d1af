"""Task models, and the wrappers that change how they train."""

from relvit_keras.models.classifier import InteractionClassifier
from relvit_keras.models.lr_capsule import LRCapsule
from relvit_keras.models.mcan import MCAN, RoutedMCAN
from relvit_keras.models.relvit import RelViT
from relvit_keras.models.rubi import RUBi

__all__ = ["MCAN", "InteractionClassifier", "LRCapsule", "RUBi", "RelViT", "RoutedMCAN"]

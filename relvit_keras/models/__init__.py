"""Task models, and the wrapper that trains any of them with RelViT."""

from relvit_keras.models.classifier import InteractionClassifier
from relvit_keras.models.relvit import RelViT

__all__ = ["InteractionClassifier", "RelViT"]

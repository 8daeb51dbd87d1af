"""The task's loss, and RelViT's two auxiliary losses."""

from relvit_keras.losses.distillation import global_loss, local_loss
from relvit_keras.losses.interaction import InteractionLoss

__all__ = ["InteractionLoss", "global_loss", "local_loss"]

"""The tasks' losses, and RelViT's two auxiliary losses."""

from relvit_keras.losses.answers import AnswerLoss
from relvit_keras.losses.distillation import global_loss, local_loss
from relvit_keras.losses.interaction import InteractionLoss

__all__ = ["AnswerLoss", "InteractionLoss", "global_loss", "local_loss"]

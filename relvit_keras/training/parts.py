"""What a caller of `train` brings in place of the package's own. This loads no backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relvit_keras.language.encoder import QuestionEncoder


@dataclass(frozen=True)
class Parts:
    """`train` explains most. Those left as None follow from the settings.

    Attributes:
        metrics: Those that the model came compiled with, as is `run_eagerly`.
    """

    model: Any = None
    backbone: Any = None
    encoder: QuestionEncoder | None = None
    optimizer: Any = None
    loss: Any = None
    callbacks: Sequence[Any] = ()
    metrics: Sequence[Any] = ()
    run_eagerly: bool = False

    @property
    def brings_weights(self) -> bool:
        return self.model is not None or self.backbone is not None

    @property
    def brings_settings(self) -> bool:
        """Whether any of them decides what a setting would."""
        return self.brings_weights or any((self.encoder, self.optimizer, self.loss))

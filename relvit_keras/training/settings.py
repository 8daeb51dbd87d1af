"""The settings of a run. Importing this loads no backend."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from relvit_keras import choices
from relvit_keras.backbones import sources
from relvit_keras.data.records import TRAIN, Table
from relvit_keras.errors import InputError, require_choice, require_positive

_LEAST_UPDATES = 1000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`relvit train`'s flags, by the same names. `for_table` fills in those left as None.

    Two can stay None: `trainable_blocks`, for all of them, and `patience`, for no early stop.
    `pooling` follows from the backbone.
    """

    model: str = "classifier"
    backbone: str = sources.DEFAULT
    image_size: int = 224
    trainable_blocks: int | None = None
    head: str | None = None
    pooling: str | None = None
    aux: str | None = None
    aux_weight: float = 0.1
    epochs: int | None = None
    batch_size: int = 16
    learning_rate: float = 3e-3
    backbone_learning_rate: float | None = None
    pos_weight: float = choices.POS_WEIGHT
    patience: int | None = None
    balance: bool = False
    framing: str = "crop"
    skip_augmentations: tuple[str, ...] = ()
    dtype: str = "float32"
    jit: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip_augmentations", tuple(self.skip_augmentations))
        require_positive(
            image_size=self.image_size,
            aux_weight=self.aux_weight,
            epochs=self.epochs,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            backbone_learning_rate=self.backbone_learning_rate,
            pos_weight=self.pos_weight,
            patience=self.patience,
        )
        if not 0 <= self.seed < 2**31 - 1:
            raise InputError(f"seed must be from 0 to {2**31 - 2}; got {self.seed}")
        allowed: dict[str, Any] = {
            "model": choices.MODELS,
            "aux": choices.MODES,
            "head": choices.HEADS,
            "pooling": choices.POOLINGS,
            "framing": choices.FRAMINGS,
            "dtype": choices.DTYPES,
            "jit": choices.JIT,
        }
        for name, options in allowed.items():
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), list(options))
        choices.require_known_augmentations(self.skip_augmentations)
        if self.trainable_blocks == 0 and self.aux not in (None, "none"):
            raise InputError(
                f"with trainable_blocks 0 the backbone is frozen, so aux {self.aux!r} could change "
                "nothing: train some blocks, or use aux 'none'"
            )

    def for_table(self, table: Table) -> Self:
        """These settings, with the defaults that depend on the table or on each other."""
        untrained = self.backbone == "tiny"
        steps = max(1, len(table.rows(TRAIN)) // self.batch_size)
        defaults: dict[str, Any] = {
            "trainable_blocks": None if untrained or self.backbone.endswith(".keras") else 2,
            "aux": "none" if self.trainable_blocks == 0 else "relvit",
            "epochs": min(max(5, math.ceil(_LEAST_UPDATES / steps)), 50),
            "backbone_learning_rate": self.learning_rate / (3 if untrained else 100),
        }
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        filled = replace(self, head=choices.choose_head(table.labels, self.head), **missing)
        if "relvit" in str(filled.aux) and table.labels and not table.concepts:
            raise InputError(f"{table.source}: the 'concepts' column is empty; fill or remove it")
        return filled

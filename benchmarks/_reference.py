"""The steps that the package and the PyTorch baselines both take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIZE, CLASSES, QUEUE_SIZE = 224, 600, 10
LEARNING_RATE, EPSILON = 1.5e-4, 1e-8
# Stochastic depth does all of its work at this rate, yet drops nothing, so losses can be compared.
DROP_PATH = 1e-9
# PVTv2-b2 takes 8.05 GFLOP an image. The student sees three images, at three times that each with
# the backward pass, and the teacher two.
GFLOP_PER_ROW = 8.05 * (3 * 3 + 2)

# The defaults of fine-tuning.
DINOV2, TRAINABLE_BLOCKS, BATCH_SIZE, RATES = "facebook/dinov2-small", 2, 16, (3e-3, 3e-5)
VIT_TINY = "hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@dataclass(frozen=True)
class Job:
    """`folder` holds the first weights, which the baseline writes."""

    folder: Path
    batch_size: int = 4
    concepts: int = 600
    bfloat16: bool = False
    classes: int = CLASSES

    def rows(self, steps: int, done: int) -> tuple[dict[str, Any], NDArray[Any]]:
        """The second step finds one entry in each of its queues, which leaves nothing to chance."""
        rng, count = np.random.default_rng(done), steps * self.batch_size
        pixels = rng.integers(0, 256, (count, 3, SIZE // 8, SIZE // 8, 3)).astype(np.float32)
        pixels = pixels.repeat(8, axis=2).repeat(8, axis=3)
        ids = np.arange(count) if done < 2 else rng.integers(0, self.concepts, count)
        inputs = {"image": pixels[:, 0], "views": pixels[:, 1:], "concepts": ids[:, None]}
        return inputs, np.eye(self.classes, dtype=np.float32)[ids % self.classes]

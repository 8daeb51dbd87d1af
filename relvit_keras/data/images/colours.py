"""Random changes of colour, in one pass over the pixels."""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_LUMA = np.array([0.299, 0.587, 0.114])
_UNCHANGED = np.eye(3)
_TO_GREY = np.tile(_LUMA, (3, 1))
_TO_MEAN = np.full((3, 3), 1 / 3)
_QUARTER_TURN = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)  # About the greys.


def jitter_colours(
    picture: Image.Image, rng: np.random.Generator, skip: Collection[str]
) -> Image.Image:
    """Brightness, contrast, saturation and hue, in any order. Together they are one affine map."""
    affine = np.eye(3, 4)
    for step in rng.permutation(4):
        if step == 3 and "hue" not in skip:
            angle = 2 * math.pi * rng.uniform(-0.1, 0.1)
            turned = math.cos(angle) * (_UNCHANGED - _TO_MEAN) + math.sin(angle) * _QUARTER_TURN
            affine = (_TO_MEAN + turned) @ affine
        elif step != 3 and "jitter" not in skip:
            pivot = np.zeros((3, 4))  # Black, for brightness.
            if step == 1:
                pivot[:, 3] = _LUMA @ affine @ [*_mean_colour(picture), 1]
            elif step == 2:
                pivot = _TO_GREY @ affine
            affine = pivot + rng.uniform(0.6, 1.4) * (affine - pivot)
    return picture.convert("RGB", tuple(affine.flat))


def _mean_colour(picture: Image.Image) -> NDArray[np.float64]:
    side = -(-max(picture.size) // 16)  # One box over millions of pixels would round toward black.
    return np.asarray(picture.reduce(side), float).mean(axis=(0, 1))

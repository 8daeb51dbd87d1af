"""An array or a tensor that a caller gives as an image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.errors import InputError

_OVERSHOOT = 64  # Resizing in floats passes 0 and 255 at sharp edges.
_MOST_NORMALISED = 6  # No mean and deviation in common use take a pixel this far.


def to_numpy(values: Any) -> NDArray[Any]:
    """Of any library's tensor. PyTorch's may be on a GPU, or part of a gradient's graph."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def as_bytes(image: Any) -> NDArray[np.uint8]:
    """(H, W), (H, W, 3) or (H, W, 4). Raises unless the values plainly run from 0 to 255."""
    pixels = to_numpy(image)
    if pixels.ndim == 2 and pixels.shape[1] in (3, 4) and len(pixels) > 4:
        raise InputError(
            f"an array of shape {pixels.shape} seems to be one row of an image. Give the image "
            "as one array, (H, W, 3)"
        )
    if pixels.ndim == 3 and pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim != 2 and pixels.shape[2:] not in ((3,), (4,)):
        raise InputError(f"an image must be (H, W), (H, W, 3) or (H, W, 4); got {pixels.shape}")
    if not pixels.size:
        raise InputError(f"an image of shape {pixels.shape} has no pixels")
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind in "bcOSU":
        raise InputError(f"pixels must be numbers from 0 to 255; these are of type {pixels.dtype}")
    is_whole, values = pixels.dtype.kind in "iu", pixels.astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError("pixels must run from 0 to 255; these hold NaN or infinity")
    low, high, slack = values.min(), values.max(), 0 if is_whole else _OVERSHOOT
    if not is_whole and low >= 0 and 0 < high <= 1.5:
        raise InputError("pixels must run from 0 to 255; these seem to run from 0 to 1")
    is_normalised = high < _MOST_NORMALISED and (low < 0 or (values % 1).any())
    if low < -slack or high > 255 + slack or is_normalised:
        remedy = "Each model normalises them itself" if high <= 255 else "Scale them, as by x / 257"
        raise InputError(
            f"pixels must run from 0 to 255; these run from {low:.4g} to {high:.5g}. {remedy}"
        )
    return values.round().clip(0, 255).astype(np.uint8)

"""The TensorFlow operations of a vision transformer and its head, in NumPy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

_Array = NDArray[Any]
_Attributes = Mapping[str, Any]


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *inputs: function(*inputs)


def _reducing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda own, x, axes: function(x, tuple(np.ravel(axes)), keepdims=own["keep_dims"])


def _product(first: str, second: str) -> Callable[..., Any]:
    """The arguments name the attributes that say whether each side is transposed."""
    return lambda own, a, b: (a.mT if own[first] else a) @ (b.mT if own[second] else b)


def _convolve(own: _Attributes, x: _Array, kernel: _Array) -> _Array:
    window, strides = kernel.shape[:2], own["strides"][1:3]
    if own["padding"] == "SAME":
        sides = zip(x.shape[1:3], window, strides, strict=True)
        spare = [max((-n) % stride + size - stride, 0) for n, size, stride in sides]
        x = np.pad(x, [(0, 0), *((n // 2, n - n // 2) for n in spare), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, window, axis=(1, 2))
    return np.tensordot(windows[:, :: strides[0], :: strides[1]], kernel, ([4, 5, 3], [0, 1, 2]))


def _slice(own: _Attributes, x: _Array, *bounds: Sequence[int]) -> _Array:
    def part(place: int, begin: int, end: int, stride: int) -> Any:
        def has(mask: str) -> bool:
            return bool(own[f"{mask}_mask"] >> place & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return begin
        return slice(None if has("begin") else begin, None if has("end") else end, stride)

    return x[tuple(part(place, *one) for place, one in enumerate(zip(*bounds, strict=True)))]


# Each takes the operation's attributes, and then its inputs. One with several outputs gives a list.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Abs": _plain(np.abs),
    "AddV2": _plain(np.add),
    "BatchMatMulV2": _product("adj_x", "adj_y"),
    "BiasAdd": _plain(np.add),
    "BroadcastTo": _plain(np.broadcast_to),
    "Cast": lambda own, x: x.astype(own["DstT"]),
    "ConcatV2": lambda _, *inputs: np.concatenate(inputs[:-1], int(inputs[-1])),
    "Conv2D": _convolve,
    "Einsum": lambda own, *inputs: np.einsum(own["equation"], *inputs, optimize=True),
    "Erf": _plain(lambda x: scipy.special.erf(x)),
    "Exp": _plain(np.exp),
    "ExpandDims": _plain(lambda x, axis: np.expand_dims(x, int(axis))),
    "Fill": _plain(np.full),
    "GatherV2": _plain(lambda x, indices, axis: np.take(x, indices, int(axis))),
    "Identity": _plain(np.asarray),
    "IsFinite": _plain(np.isfinite),
    "Less": _plain(np.less),
    "Log": _plain(np.log),
    "MatMul": _product("transpose_a", "transpose_b"),
    "Max": _reducing(np.max),
    "Maximum": _plain(np.maximum),
    "Mean": _reducing(np.mean),
    "Minimum": _plain(np.minimum),
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Pack": lambda own, *inputs: np.stack(inputs, own["axis"]),
    "Pad": _plain(np.pad),
    "Pow": _plain(np.power),
    "RealDiv": _plain(np.divide),
    "Relu": _plain(lambda x: np.maximum(x, 0)),
    "Reshape": _plain(np.reshape),
    "Rsqrt": _plain(lambda x: 1 / np.sqrt(x)),
    "SelectV2": _plain(np.where),
    "Softmax": _plain(lambda x: scipy.special.softmax(x, axis=-1)),
    "Sqrt": _plain(np.sqrt),
    "Square": _plain(np.square),
    "SquaredDifference": _plain(lambda a, b: np.square(a - b)),
    "Squeeze": lambda own, x: np.squeeze(x, tuple(own["squeeze_dims"]) or None),
    "StopGradient": _plain(np.asarray),
    "StridedSlice": _slice,
    "Sub": _plain(np.subtract),
    "Sum": _reducing(np.sum),
    "Tanh": _plain(np.tanh),
    "Tile": _plain(np.tile),
    "Transpose": _plain(np.transpose),
    "Unpack": lambda own, x: list(np.moveaxis(x, own["axis"], 0)),
}

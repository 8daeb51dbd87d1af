"""How much of a GPU's memory new variables can still take. Each backend has its own pool there."""

import math
import os

import keras


def free_gpu_memory() -> float:
    """In bytes, on the GPU where Keras puts a variable. With no GPU there is no limit."""
    asks = {"tensorflow": _of_tensorflow, "jax": _of_jax, "torch": _of_torch}
    return asks[keras.backend.backend()]()


def _of_tensorflow() -> float:
    import tensorflow as tf

    if not tf.config.list_logical_devices("GPU"):
        return math.inf
    # Only a session tells the size of the pool.
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        first = next(device for device in session.list_devices() if device.device_type == "GPU")
    return first.memory_limit_bytes - tf.config.experimental.get_memory_info("GPU:0")["current"]


def _of_jax() -> float:
    import jax

    stats = jax.local_devices()[0].memory_stats() or {}  # A CPU keeps none.
    return (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)


def _of_torch() -> float:
    import torch

    device = os.environ.get("KERAS_TORCH_DEVICE", "cuda")
    if not (device.startswith("cuda") and torch.cuda.is_available()):
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached

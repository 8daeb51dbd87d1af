"""Small models, batches and processes that several test files share."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import keras
import numpy as np
from keras import layers
from safetensors.numpy import load_file

from relvit_keras.cli.main import main

ROOT = Path(__file__).parent.parent
BACKEND = keras.backend.backend()
CLASSES = 3
PHOTO_FLAGS = ["--backbone", "tiny", "--image-size", 32, "--epochs", 2, "--trainable-blocks", 1]
PHOTO_FLAGS += ["--aux", "relvit"]
QUESTION_FLAGS = ["--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 2]
SHORT_FLAGS = ["--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 7, "--batch-size", 12]
SHORT_FLAGS += ["--aux", "relvit"]
to_numpy = keras.ops.convert_to_numpy


def train(table, folder, *flags):
    assert main(list(map(str, ["train", table, "--out", folder, *flags]))) == 0
    return folder


def small_backbone(size=8, batch_norm=False, dtype=None):
    """Pixels to (B, size / 4, size / 4, 6). Its first convolution is frozen."""
    return keras.Sequential(
        [
            keras.Input((size, size, 3)),
            layers.Rescaling(1 / 127.5, -1, dtype=dtype),
            layers.Conv2D(4, 2, 2, trainable=False, name="frozen", dtype=dtype),
            *([layers.BatchNormalization(momentum=0.5, dtype=dtype)] if batch_norm else []),
            layers.Conv2D(6, 2, 2, activation="tanh", dtype=dtype),
        ],
        name="backbone",
    )


def save_colour_backbone(path):
    """Stands for a pretrained one: it measures how red, green, blue, light and dark a pixel is."""
    model = keras.Sequential([keras.Input((16, 16, 3)), layers.Dense(5, "relu")])
    tints, lightness = np.eye(3) - 1 / 3, np.full((3, 1), 1 / 3)
    model.set_weights([np.c_[tints, lightness, -lightness] / 100, np.array([0, 0, 0, -1.2, 1.2])])
    model.save(path)
    return path


def functional_model(backbone):
    images = keras.Input(backbone.input_shape[1:])
    pooled = layers.GlobalAveragePooling2D()(backbone(images))
    return keras.Model(images, layers.Dense(CLASSES)(pooled))


def random_batch(rows=4, size=8, seed=0):
    """Each row has one class, which is also its one concept."""
    rng = np.random.default_rng(seed)
    classes = np.arange(rows) % CLASSES
    inputs = {
        "image": rng.uniform(0, 255, (rows, size, size, 3)).astype("float32"),
        "views": rng.uniform(0, 255, (rows, 2, size, size, 3)).astype("float32"),
        "concepts": np.stack([np.full(rows, -1), classes], axis=1).astype("int32"),
    }
    return inputs, np.eye(CLASSES, dtype="float32")[classes]


def values(variables):
    return [np.array(variable.numpy()) for variable in variables]


def assert_all_close(actual, expected, atol=0):
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(left, right, atol=atol, rtol=0)


def assert_same_checkpoint(left, right):
    actual, expected = (load_file(folder / "checkpoint.safetensors") for folder in (left, right))
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5, err_msg=name)


def compiled(function):
    """`function` under the backend's compiler. It must change no variable."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True)
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    import torch

    return torch.compile(function)


def gradients(function, *arrays):
    """Of a scalar `function`, for each of its arguments."""
    tensors = [keras.ops.convert_to_tensor(array) for array in arrays]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(tensors)
            value = function(*tensors)
        found = tape.gradient(value, tensors)
    elif BACKEND == "jax":
        import jax

        found = jax.grad(lambda tensors: function(*tensors))(tensors)
    else:
        import torch

        found = torch.autograd.grad(function(*(t.requires_grad_() for t in tensors)), tensors)
    return [to_numpy(gradient) for gradient in found]


def quick_compiler():
    """Under this `torch.compile` traces both passes, but spends no minutes on generating C++."""
    if BACKEND != "torch" or os.environ.get("RELVIT_TEST_INDUCTOR"):
        return nullcontext()
    import torch

    return torch.compiler.set_stance(force_backend="aot_eager")


def python(*arguments, backend=BACKEND):
    """Run a fresh interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"KERAS_BACKEND": backend},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout

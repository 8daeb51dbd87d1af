"""A user's script, with models that owe nothing to this package.

python -m tests.training.own_script functional|subclassed TABLE OUT [BATCH_TO_DIE_AT]
"""

import os
import signal
import sys

import keras
from keras import layers, ops

import relvit_keras as rk


def eyes():
    return keras.Sequential(
        [layers.Rescaling(1 / 127.5, -1), layers.Conv2D(8, 4, 4, activation="gelu")], name="eyes"
    )


class Net(keras.Model):
    """It is not registered with Keras, takes any size, and returns logits."""

    def __init__(self, classes, **kwargs):
        super().__init__(**kwargs)
        self.eyes, self.dropout, self.head = eyes(), layers.Dropout(0.2), layers.Dense(classes)

    def call(self, images, training=None):
        return self.head(self.dropout(ops.max(self.eyes(images), (1, 2)), training=training))

    def get_config(self):
        return super().get_config() | {"classes": self.head.units}


def functional(classes, activation=None, size=16):
    images = keras.Input((size, size, 3))
    pooled = layers.Dropout(0.2)(layers.GlobalMaxPooling2D()(eyes()(images)))
    return keras.Model(images, layers.Dense(classes, activation)(pooled))


class Killer(keras.callbacks.Callback):
    def __init__(self, batches):
        self.left = batches

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), signal.SIGKILL)


def train(kind, table, out, fatal=0):
    keras.utils.set_random_seed(3)
    settings = {"epochs": 3, "batch_size": 12, "checkpoint_minutes": 1e-9}
    if kind == "functional":  # As Keras's own guides have it, and with no RelViT.
        model = functional(12, "softmax")
        parts = {
            "optimizer": keras.optimizers.RMSprop(0.01),
            "loss": "sparse_categorical_crossentropy",
        }
    else:
        model, parts = Net(12), {"backbone": "eyes"}
        settings |= {"image_size": 16, "backbone_learning_rate": 3e-3, "framing": "pad"}
        settings["aux"] = "relvit"
    settings, callbacks = rk.training.Settings(**settings), [Killer(int(fatal))]
    return rk.train(table, out, settings, model=model, callbacks=callbacks, resume=True, **parts)


if __name__ == "__main__":
    train(*sys.argv[1:])

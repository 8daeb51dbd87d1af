"""Models as a user would write them. Run as a script, it trains them with TensorFlow absent."""

import json
import sys

if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # Any import of it now fails.

import keras
import numpy as np
from keras import layers, ops

import relvit_keras as rk


@keras.saving.register_keras_serializable(package="tests")
class Encoder(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.patches = layers.Conv2D(8, 4, 4, activation="gelu")
        self.dropout = layers.Dropout(0.1)

    def call(self, images, training=None):
        return self.dropout(self.patches(images / 127.5 - 1), training=training)


@keras.saving.register_keras_serializable(package="tests")
class TakesTensor(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.backbone = Encoder()
        self.dense = layers.Dense(3)

    def call(self, images):
        return self.dense(ops.mean(self.backbone(images), axis=(1, 2)))


@keras.saving.register_keras_serializable(package="tests")
class TakesDict(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3)
        self.encoder = Encoder()

    def call(self, inputs):
        assert set(inputs) <= {"image", "hint"}
        logits = self.dense(ops.mean(self.encoder(inputs["image"]), axis=(1, 2)))
        return logits + inputs["hint"] if "hint" in inputs else logits


def functional(structure):
    image, hint = keras.Input((8, 8, 3), name="image"), keras.Input((3,), name="hint")
    logits = layers.Dense(3)(layers.GlobalAveragePooling2D()(Encoder(name="encoder")(image)))
    if structure == "tensor":
        return keras.Model(image, logits)
    inputs = {"image": image, "hint": hint} if structure == "dict" else [hint, image]
    return keras.Model(inputs, logits + hint)


class Colours:
    """A map-style data set: noise in which one channel is bright, and names the class."""

    def __len__(self):
        return 48

    def __getitem__(self, index):
        image = np.random.default_rng(index).integers(0, 100, (12, 10, 3), dtype="uint8")
        image[..., index % 3] += 150
        inputs = {
            "image": rk.data.prepare_image(image, 8),
            "views": rk.data.make_views(image, 8, index, skip=("hue", "grey")),
            "concepts": np.array([index % 3, -1]),
        }
        return inputs, index % 3


if __name__ == "__main__":
    from torch.utils.data import DataLoader

    keras.utils.set_random_seed(0)
    loader, results = DataLoader(Colours(), batch_size=12, shuffle=True), {}
    for kind, model in [
        ("functional", rk.models.RelViT(functional("tensor"), 3, backbone="encoder")),
        ("subclassed", rk.models.RelViT(TakesTensor(), 3)),
    ]:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.02), loss, metrics=["accuracy"])
        model.fit(loader, epochs=5, shuffle=False, verbose=0)
        results[kind] = {
            "accuracy": model.evaluate(loader, verbose=0, return_dict=True)["accuracy"],
            "writes": model.auxiliary.dictionary.writes.numpy().tolist(),
        }
    rk.backbones.from_preset("tiny", 32, trainable_blocks=1)
    print(json.dumps(results))

"""`export`, for models that are in no run."""

import json

import keras
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.serving import Client, export
from tests.helpers import BACKEND, functional_model, random_batch, small_backbone, to_numpy
from tests.serving.checks import assert_lean

LABELS = ["007", "chat", "rêve"]


def pixels_of(photos, size=8, framing="squash"):
    return np.stack([rk.data.prepare_image(photo, size, framing) for photo in photos])


def scores_of(results):
    rows = [{guess["label"]: guess["score"] for guess in row["predictions"]} for row in results]
    return np.array([[row[label] for label in LABELS] for row in rows])


@pytest.mark.slow_on("jax", "torch")
def test_a_subclassed_model_inside_relvit_with_another_input(server, photos):
    class Tilted(keras.Model):
        """Defined where no other process could import it from."""

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.eyes = keras.Sequential(
                [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(6, 3)]
            )
            self.head = keras.layers.Dense(3)

        def call(self, inputs):
            return self.head(keras.ops.mean(self.eyes(inputs["image"]), (1, 2))) + inputs["tilt"]

    tilt = np.random.default_rng(0).normal(size=(7, 3)).astype("float32")
    inputs, targets = random_batch()
    model = rk.models.RelViT(Tilted(), 3, backbone="eyes")
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    model.train_on_batch(inputs | {"tilt": tilt[:4]}, targets)
    options = {
        "labels": LABELS,
        "activation": "sigmoid",
        "image_size": 8,
        "example": {"tilt": tilt},
    }
    path = export(model, server.repository / "tilted", thresholds={"chat": 0}, **options)

    logits = model.task_model({"image": pixels_of(photos), "tilt": tilt})
    expected = to_numpy(keras.ops.sigmoid(logits))
    with Client(server.rest, "tilted", batch_size=3) as client:
        results, embeddings = client.predict(photos, inputs={"tilt": tilt}), client.embed(photos)
        with pytest.raises(rk.InputError, match=r"takes images and the inputs \['tilt'\]"):
            client.predict(photos)
    np.testing.assert_allclose(scores_of(results), expected, atol=1e-4)
    present = [list(np.compress(row >= [0.5, 0, 0.5], LABELS)) for row in expected]
    assert [result["present"] for result in results] == present
    tokens = to_numpy(model.task_model.eyes(pixels_of(photos)))
    np.testing.assert_allclose(embeddings, tokens.mean(axis=(1, 2)), atol=1e-4)
    assert json.loads((path / "assets/labels.json").read_bytes()) == LABELS
    assert_lean(path, model.task_model)


@pytest.mark.slow_on("torch")
@pytest.mark.skipif(
    BACKEND != "torch", reason="JAX takes the same path, and TensorFlow never saves"
)
def test_a_model_that_changes_when_saved_is_refused(tmp_path):
    class Forgetful(keras.layers.Layer):
        def __init__(self, sign=1, **kwargs):
            super().__init__(**kwargs)
            self.sign = sign

        def call(self, x):
            return self.sign * keras.ops.mean(x, (1, 2)) / 1e4  # Nearly flat after a softmax.

        def get_config(self):
            return {"name": self.name}

    model = keras.Sequential([keras.Input((8, 8, 3)), Forgetful(-1)])
    with pytest.raises(rk.InputError, match="differently once saved"):
        export(model, tmp_path / "model", labels=LABELS, activation="softmax")
    assert not list(tmp_path.iterdir())


def test_mixed_precision_and_grouped_convolutions_become_plain_float32(server, photos):
    def make(dtype):
        backbone = small_backbone(dtype=dtype)
        backbone.add(keras.layers.Conv2D(6, 1, groups=2, dtype=dtype))
        return functional_model(backbone)

    mixed, plain = make("mixed_bfloat16"), make("float32")
    plain.set_weights(mixed.get_weights())
    path = export(mixed, server.repository / "mixed", labels=LABELS, activation="none")
    assert mixed.get_layer("backbone").layers[-1].compute_dtype == "bfloat16"
    with Client(server.grpc, "mixed") as client:
        actual = scores_of(client.predict(photos))
    np.testing.assert_allclose(actual, plain(pixels_of(photos)), atol=1e-4)
    assert_lean(path, plain)


@pytest.mark.slow
def test_a_model_of_region_features_inside_rubi(server, monkeypatch):
    model = rk.models.MCAN.from_preset("small", None, ["is", "it", "red"], LABELS, num_blocks=1)
    features = np.random.default_rng(0).normal(size=(3, 5, 6)).astype("float32")
    features[0, 3:] = 0
    questions = ["Is it red?", "It is", "Red zebra"]
    expected = keras.ops.softmax(model({"features": features, **model.encoder.encode(questions)}))
    with pytest.raises(rk.InputError, match="example="):
        export(model, server.repository / "regions")
    path = export(
        rk.models.RUBi(model), server.repository / "regions", example={"features": features}
    )
    with Client(server.rest, "regions", batch_size=2) as client:
        assert list(client.card()["inputs"]) == ["features", "question"]
        results = client.predict(questions=questions, inputs={"features": features})
        assert client.ask(None, questions, inputs={"features": features}) == results
        assert client.predict(questions=[], inputs={"features": features[:0]}) == []
        earlier = {key: value for key, value in client.card().items() if key != "ask"}
        monkeypatch.setattr(client, "card", lambda: earlier)
        assert client.ask(None, questions, inputs={"features": features}) == results
    np.testing.assert_allclose(scores_of(results), expected, atol=1e-4)
    assert_lean(path, model)


def by_python(x):
    import tensorflow as tf

    return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="a Lambda layer can't be saved safely")
@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (lambda x: x - keras.ops.mean(x, 0), {}, "apart in their scores"),
        (lambda x: x * np.nan, {}, "are nan apart"),
        (by_python, {}, "TF Serving can't run 'PyFunc'"),
        (abs, {"labels": LABELS[:2]}, r"there are 2 labels, but \w+ returns \(None, 3\)"),
        (abs, {"labels": None}, "labels must be a list"),
        (abs, {"activation": None}, "activation must be one of"),
        (abs, {"thresholds": {"chien": 0.1}}, "thresholds names 'chien'"),
    ],
    ids=["batch", "nan", "python", "count", "labels", "activation", "thresholds"],
)
def test_a_refused_export_leaves_nothing(tmp_path, last, options, message):
    inner = functional_model(small_backbone())
    model = keras.Sequential([keras.Input((8, 8, 3)), inner, keras.layers.Lambda(last, (3,))])
    with pytest.raises(rk.InputError, match=message):
        export(model, tmp_path / "model", **{"labels": LABELS, "activation": "sigmoid"} | options)
    assert not list(tmp_path.iterdir())

"""The ONNX and LiteRT exports, opened as a user opens them."""

import json
import re
import shutil

import keras
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from keras import ops

import relvit_keras as rk
from relvit_keras.serving import protocol
from relvit_keras.serving.portable import runtime_of
from tests.helpers import BACKEND, ROOT
from tests.serving import models

both_formats = pytest.mark.parametrize("format", ["onnx", "litert"])
slow = pytest.mark.slow
OWN = {"labels": ["a", "b", "c"], "activation": "none"}


def scores_from(path, batch):
    if (path / "model.onnx").exists():
        return onnxruntime.InferenceSession(path / "model.onnx").run(["scores"], batch)[0]
    run = Interpreter(str(path / "model.tflite")).get_signature_runner()
    rows = range(len(next(iter(batch.values()))))
    return [run(**{key: x[row, None] for key, x in batch.items()})["scores"][0] for row in rows]


def own_model(last):
    """Its three outputs are `last` of a pixel's colours, scaled from -6 to 6."""
    images = keras.Input((2, 2, 3))
    return keras.Model(images, keras.layers.Lambda(last, (3,))(images[:, 0, 0] / 21.25 - 6))


@slow
@both_formats
@pytest.mark.parametrize("name", models.MAKERS)
def test_it_gives_the_keras_models_scores(name, format, photos, tmp_path):
    model = models.stored_model(name)
    path = models.export(model, tmp_path / name, format=format)
    batch, card = models.inputs_of(model, photos), json.loads((path / "card.json").read_text())
    np.testing.assert_allclose(scores_from(path, batch), models.scores_of(model, photos), atol=1e-4)
    assert {key: x["shape"][1:] for key, x in card["inputs"].items()} == {
        key: list(x.shape[1:]) for key, x in batch.items()
    }
    if card["question"]:
        encoded = rk.language.QuestionEncoder(**card["question"]).encode(
            models.QUESTIONS, models.trees()
        )
        np.testing.assert_equal(encoded, {key: batch[key] for key in encoded})


@both_formats
def test_erf_and_erfc_convert_however_they_are_used(format, tmp_path):
    def last(x):
        return ops.erf(x) + 3 * ops.erfc(x / 2) + x * (0.5 + 0.5 * ops.erf(x)) - ops.gelu(x, False)

    model = own_model(last)
    levels = np.concatenate([np.linspace(0, 255, 99), 127.5 + np.linspace(-0.3, 0.3, 99)])
    images = np.broadcast_to(levels.reshape(-1, 1, 1, 3), (66, 2, 2, 3)).astype("float32")
    path = rk.serving.export(model, tmp_path / "model", format=format, **OWN)
    np.testing.assert_allclose(scores_from(path, {"image": images}), model(images), atol=1e-5)


@both_formats
def test_argmax_and_argmin_convert(format, tmp_path):
    def last(x):
        best, worst = ops.argmax(x, 1, keepdims=True), ops.argmin(x, axis=-1)[:, None]
        return x + ops.cast(best + 3 * worst, "float32")

    model, images = own_model(last), np.random.default_rng(0).uniform(0, 255, (9, 2, 2, 3))
    path = rk.serving.export(model, tmp_path / "model", format=format, **OWN)
    scores = scores_from(path, {"image": images.astype("float32")})
    np.testing.assert_allclose(scores, model(images), atol=1e-5)


@pytest.mark.parametrize("format", ["onnx", pytest.param("litert", marks=slow)])
def test_the_docs_example_gives_a_runs_predictions(
    format, relvit, photo_run, photos, tmp_path, monkeypatch
):
    run = shutil.copytree(photo_run, tmp_path / "runs/photos")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", BACKEND)  # `export` sets it, for good.
    relvit("calibrate", run)
    exported = relvit("export", run, "--format", format, "--json")
    assert exported["path"] == f"exports/photos-{format}/1"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exports", "runs"]

    blocks = re.findall("```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    (code,) = [block for block in blocks if exported["path"] in block]
    if format == "litert":  # The page gives the thresholds' lines once, with ONNX.
        code += re.search(r"^rows = zip.*?present = \[\]$", "".join(blocks), re.M | re.S)[0]
    exec(code.replace("new.jpg", photos[0]), names := {})
    (expected,) = rk.load_run(run).predict(photos[0], top=99)
    scores = {guess["label"]: guess["score"] for guess in expected["predictions"]}
    labels = json.loads((tmp_path / exported["path"] / "labels.json").read_text())
    assert dict(zip(labels, names["scores"], strict=True)) == pytest.approx(scores, abs=1e-4)
    assert names["unfamiliar"] == expected["unfamiliar"]
    assert names["present"] == expected["present"]


@slow
@both_formats
def test_a_routed_run_needs_no_parser_fitted(format, question_run, photos, tmp_path):
    run = rk.load_run(folder := shutil.copytree(question_run, tmp_path / "run"))
    path = run.export(tmp_path / "routed", format=format)
    assert not (folder / "parser.safetensors").exists()
    card, question = json.loads((path / "card.json").read_text()), "Is there a red circle?"
    batch = rk.language.QuestionEncoder(**card["question"]).encode([question])
    batch["image"] = rk.data.prepare_image(photos[0], **card["image"])[None]
    (expected,) = run.predict(photos[0], question, top=99)
    scores = dict(zip(card["classes"], scores_from(path, batch)[0], strict=True))
    assert scores == pytest.approx(
        {x["label"]: x["score"] for x in expected["predictions"]}, abs=1e-4
    )


@slow
@both_formats
@pytest.mark.every_backend
def test_each_backend_exports(format, photos, tmp_path):
    model = models.stored_model("tiny_cnn")
    scores = scores_from(
        models.export(model, tmp_path, format=format), models.inputs_of(model, photos)
    )
    np.testing.assert_allclose(scores, models.scores_of(model, photos), atol=1e-4)


def by_bessel(x):
    import tensorflow as tf

    return tf.math.special.bessel_j0(x)


@both_formats
def test_a_model_that_does_not_convert_is_refused_with_the_reason(format, tmp_path):
    with pytest.raises(rk.InputError, match=r"no counterpart of the TensorFlow op 'BesselJ0'"):
        rk.serving.export(own_model(by_bessel), tmp_path / "model", format=format, **OWN)
    assert not list(tmp_path.iterdir())


@both_formats
def test_a_file_that_scores_differently_never_appears(format, tmp_path, monkeypatch):
    def drifting(function, specs, file):
        def shifted(batch):
            return {k: x if k == "unfamiliar" else x + 0.02 for k, x in function(batch).items()}

        convert(shifted, specs, file)

    convert = runtime_of(format).convert
    monkeypatch.setattr(runtime_of(format), "convert", drifting)
    with pytest.raises(
        rk.InputError, match=r"(ONNX|LiteRT) export and the Keras model are .* apart"
    ):
        rk.serving.export(own_model(ops.tanh), tmp_path / "model", format=format, **OWN)
    assert not list(tmp_path.iterdir())


def test_a_wrong_format_a_missing_extra_and_too_many_weights_are_named(tmp_path, monkeypatch):
    model = own_model(ops.tanh)
    with pytest.raises(rk.InputError, match="format must be one of savedmodel, onnx, litert"):
        rk.serving.export(model, tmp_path, format="tflite", **OWN)
    monkeypatch.setattr(keras.Model, "count_params", lambda _: 600_000_000)
    with pytest.raises(rk.InputError, match=r"2\.4 GB of weights"):
        rk.serving.export(model, tmp_path, format="onnx", **OWN)
    monkeypatch.setattr(protocol, "find_spec", lambda name: name != "tf2onnx")
    with pytest.raises(ImportError, match=r"pip install tf2onnx, or this package's extra \[onnx\]"):
        rk.serving.export(model, tmp_path, format="onnx", **OWN)

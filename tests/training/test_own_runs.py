"""`rk.train` with a user's own model, from its first batch to a SavedModel."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import softmax
from sklearn.metrics import average_precision_score

import relvit_keras as rk
from relvit_keras.training import Settings
from tests.helpers import (
    ROOT,
    SHORT_FLAGS,
    assert_all_close,
    assert_same_checkpoint,
    to_numpy,
)
from tests.training import own_script
from tests.training.own_script import Net, functional

IMPORT = "--import", own_script.__name__
BRIEF = {"epochs": 1, "batch_size": 24}


def read(path):
    return json.loads(path.read_text())


def served_scores(path, **request):
    import tensorflow as tf

    reply = tf.saved_model.load(str(path)).signatures["serving_default"](
        **{name: tf.constant(values) for name, values in request.items()}
    )
    return reply.get("all_scores", reply["scores"]).numpy()


@pytest.fixture(scope="module")
def finished(scenes, tmp_path_factory):
    """By kind, a run that nothing stopped."""
    folder = tmp_path_factory.mktemp("own")
    for kind in ("functional", "subclassed"):
        own_script.train(kind, scenes, folder / kind)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    ["functional", pytest.param("subclassed", marks=pytest.mark.slow_on("tensorflow", "jax"))],
)
def test_through_a_kill_and_a_resume_to_a_saved_model(kind, finished, scenes, tmp_path):
    out = tmp_path / "run"
    command = [sys.executable, "-m", own_script.__name__, kind, scenes, out, "7"]
    killed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr[-2000:]
    assert len(read(out / "history.json")) == 1
    run = own_script.train(kind, scenes, out)
    assert_same_checkpoint(out, finished / kind)

    # The user's own way to the scores: Keras's loader, and the activation that they chose.
    model = keras.saving.load_model(out / "model.keras", {"Net": Net}, compile=False)
    rows = rk.data.load_table(scenes).rows("test")
    framing = "squash" if kind == "functional" else "pad"
    outputs = to_numpy(model(np.stack([rk.data.prepare_image(r.image, 16, framing) for r in rows])))
    expected = outputs if kind == "functional" else softmax(outputs, axis=1)
    assert np.ptp(expected, axis=0).max() > 0.01

    path = run.export(tmp_path / "served")
    served = served_scores(path, image_bytes=[Path(row.image).read_bytes() for row in rows])
    np.testing.assert_allclose(served, expected, atol=1e-4)
    best = [result["predictions"][0]["score"] for result in run.predict([r.image for r in rows])]
    np.testing.assert_allclose(best, expected.max(axis=1), atol=1e-5)
    truth = [[label in row.labels for label in run.labels] for row in rows]
    mean = 100 * average_precision_score(truth, expected)
    assert read(out / "metrics.json")["test"]["map"] == pytest.approx(mean)


def test_the_runs_describe_their_models(finished):
    plain, guided = (rk.load_run(finished / kind).settings for kind in ("functional", "subclassed"))
    assert (plain.model, plain.image_size, plain.aux, plain.head) == (
        "own-classifier",
        16,
        "none",
        None,
    )
    assert plain.backbone == "own Functional with 500 parameters"
    assert (plain.learning_rate, plain.backbone_learning_rate) == (0.01, 0.01)
    assert (guided.backbone, guided.aux) == ("own Sequential with 392 parameters", "relvit")
    assert "concept_local_loss" in read(finished / "subclassed/history.json")[0]


@pytest.mark.parametrize("kind", ["functional", "subclassed"])
def test_the_commands_take_it(kind, finished, relvit, scenes, tmp_path):
    run = shutil.copytree(finished / kind, tmp_path / "run")
    flags = IMPORT if kind == "subclassed" else ()
    assert relvit("evaluate", run, *flags, "--per-class", "--json") == read(run / "metrics.json")
    assert len(relvit("calibrate", run, *flags, "--json")["classes"]) == 12
    image = scenes.parent / "images/test_0000.png"
    assert "present" in relvit("predict", run, image, *flags, "--json")[0]
    assert "warning" not in relvit("report", run, *flags)
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "Worst mistakes" in page and ("Token matches" in page) == (kind == "subclassed")


def test_a_run_imports_nothing_unless_it_is_told_to(finished, scenes, tmp_path):
    marker = tmp_path / "imported"
    (tmp_path / "mine.py").write_text(
        f"open({str(marker)!r}, 'w')\nfrom {own_script.__name__} import Net\n"
    )
    run = shutil.copytree(finished / "subclassed", tmp_path / "run")

    def export(*flags):
        command = [sys.executable, "-m", "relvit_keras", "export", run, "--to", tmp_path / "served"]
        return subprocess.run([*command, *flags], cwd=ROOT, capture_output=True, text=True)

    refused = export()
    assert refused.returncode == 1 and "your own 'Net'" in refused.stderr
    assert "--import MODULE" in refused.stderr and not marker.exists()
    assert export("--import", tmp_path / "mine.py").returncode == 0 and marker.exists()


def test_the_command_resumes_it_and_starts_from_it(finished, relvit, scenes, tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch:
                raise KeyboardInterrupt

    settings = Settings(epochs=2, batch_size=24)
    with pytest.raises(KeyboardInterrupt):
        rk.train(scenes, tmp_path / "a", settings, model=functional(12), callbacks=[Stop()])
    relvit("train", scenes, "--out", tmp_path / "a", "--resume", "--epochs", 2, "--batch-size", 24)
    assert len(read(tmp_path / "a/history.json")) == 2

    source = finished / "subclassed"
    flags = "--init-from", source, "--epochs", 1, "--learning-rate", 1e-12, "--aux", "none"
    scores = relvit("train", scenes, "--out", tmp_path / "b", *flags, *IMPORT, "--json")
    assert scores["test"]["map"] == pytest.approx(read(source / "metrics.json")["test"]["map"])


def test_with_no_model_it_does_what_the_command_does(untouched, scenes, tmp_path, caplog, capsys):
    names = [flag[2:].replace("-", "_") for flag in SHORT_FLAGS[::2]]
    with caplog.at_level("INFO", "relvit_keras"):
        run = rk.train(
            scenes, tmp_path, Settings(**dict(zip(names, SHORT_FLAGS[1::2], strict=True)))
        )
    assert_same_checkpoint(tmp_path, untouched)
    assert run.evaluate() == read(untouched / "metrics.json") == read(tmp_path / "metrics.json")
    assert "Epoch 7/7" in caplog.text and "Epoch" not in "".join(capsys.readouterr())


def test_an_own_backbone_gets_the_packages_head(scenes, tmp_path):
    settings = Settings(image_size=16, pooling="mean", aux="relvit", **BRIEF)
    run = rk.train(scenes, tmp_path, settings, backbone=own_script.eyes())
    assert (type(run.model), run.model.pooling) == (rk.models.InteractionClassifier, "mean")
    assert (run.settings.backbone, run.settings.aux) == (
        "own Sequential with 392 parameters",
        "relvit",
    )


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_models_own_loss_method_runs(scenes, tmp_path):
    class Taxed(Net):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return 1000 + super().compute_loss(x, y, y_pred, sample_weight, training)

    settings = Settings(image_size=16, **BRIEF)
    rk.train(scenes, tmp_path, settings, model=Taxed(12), backbone="eyes")
    assert 1000 < read(tmp_path / "history.json")[0]["loss"] < 1010
    assert rk.train(scenes, tmp_path, settings, model=Taxed(12), backbone="eyes", resume=True)


@pytest.mark.quick_on("tensorflow")
@pytest.mark.slow
def test_an_own_question_model(question_scenes, tmp_path):
    table = rk.data.load_table(question_scenes)
    encoder = rk.language.QuestionEncoder(
        rk.language.build_vocabulary(table.questions("train")), 12
    )
    image, question = keras.Input((16, 16, 3), name="image"), keras.Input((12,), name="question")
    seen = layers.GlobalMaxPooling2D()(own_script.eyes()(image))
    asked = ops.mean(layers.Embedding(encoder.num_ids, 8)(question), axis=1)
    model = keras.Model([question, image], layers.Dense(len(table.labels))(20 * seen * asked))
    with pytest.raises(rk.InputError, match="Pass encoder="):
        rk.train(table, tmp_path / "run", model=model)
    rk.train(
        table, tmp_path / "run", Settings(**BRIEF), model=model, encoder=encoder, backbone="eyes"
    )

    run, row = rk.load_run(tmp_path / "run"), table.rows("test")[0]
    assert (run.settings.model, run.settings.max_words) == ("own-answerer", 12)
    pixels = rk.data.prepare_image(row.image, 16, "squash")[None]
    expected = to_numpy(ops.softmax(model([encoder.encode([row.question])["question"], pixels])))
    (result,) = run.predict(row.image, row.question, top=1)
    assert result["predictions"][0]["score"] == pytest.approx(expected.max(), abs=1e-5)
    request = {"image_bytes": [Path(row.image).read_bytes()], "question": [row.question]}
    served = served_scores(run.export(tmp_path / "served"), **request)
    assert served[0, 0] == pytest.approx(expected.max(), abs=1e-4)
    assert "Token matches" in rk.report.write_report(run).read_text(encoding="utf-8")


def test_keras_callbacks_see_the_model_and_an_early_stop_is_final(scenes, tmp_path):
    def train():
        model = compiled(
            functional(12, "softmax"), "adam", "sparse_categorical_crossentropy", None, ["accuracy"]
        )
        callbacks = [
            keras.callbacks.EarlyStopping("val_accuracy", min_delta=9, mode="max"),
            keras.callbacks.ModelCheckpoint(tmp_path / "own.weights.h5", save_weights_only=True),
            keras.callbacks.CSVLogger(tmp_path / "run/log.csv"),
        ]
        rk.train(
            scenes,
            tmp_path / "run",
            Settings(epochs=9),
            model=model,
            callbacks=callbacks,
            resume=True,
        )
        return model

    trained, fresh = train(), train()
    assert len(read(tmp_path / "run/history.json")) == 2 and not fresh.optimizer.iterations.numpy()
    assert "val_accuracy" in (tmp_path / "run/log.csv").read_text()
    fresh.load_weights(tmp_path / "own.weights.h5")
    assert_all_close(fresh.get_weights(), trained.get_weights())


def normalised_outside():
    pooled = [layers.GlobalMaxPooling2D(), layers.Dense(12)]
    return keras.Sequential(
        [keras.Input((16, 16, 3)), layers.Rescaling(1 / 255), own_script.eyes(), *pooled]
    )


class Softened(Net):
    def call(self, images):
        return ops.softmax(super().call(images))


class Squashed(Net):
    def call(self, images):
        return ops.sigmoid(super().call(images))


@pytest.mark.parametrize(("kind", "activation"), [(Net, "softmax"), (Squashed, "none")])
def test_probabilities_are_told_from_logits_that_look_like_them(kind, activation, scenes, tmp_path):
    model = kind(12)
    model(np.zeros((1, 16, 16, 3), "float32"))
    model.head.set_weights([np.zeros((8, 12)), np.full(12, 0.5)])
    run = rk.train(scenes, tmp_path, Settings(image_size=16, **BRIEF), model=model)
    assert run.activation == activation


class OwnSparse(keras.losses.SparseCategoricalCrossentropy):
    pass


def with_lambda():
    return keras.Sequential([functional(12), layers.Lambda(lambda x: x)])


def compiled(model, *arguments):
    model.compile(*arguments)
    return model


@pytest.mark.parametrize(
    ("settings", "parts", "message"),
    [
        (
            {},
            lambda: {"model": functional(5)},
            r"must return the shape \(2, 12\); it returns \(2, 5\)",
        ),
        ({}, lambda: {"model": with_lambda()}, "use no Lambda layer"),
        (
            {"image_size": 32},
            lambda: {"model": functional(12)},
            "image_size is 32, but the model has 16",
        ),
        (
            {"backbone": "tiny"},
            lambda: {"model": functional(12)},
            "backbone is 'tiny', but the model has 'own",
        ),
        ({"head": "flat"}, lambda: {"model": functional(12)}, "head is a setting of classifier"),
        ({"aux": "esvit"}, lambda: {"model": functional(12)}, "it names no backbone"),
        ({"distribute": True}, lambda: {"model": functional(12)}, "inside rk.training.Experiment"),
        (
            {"aux": "esvit"},
            lambda: {"model": normalised_outside(), "backbone": "eyes"},
            "normalise it inside",
        ),
        (
            {"trainable_blocks": 1},
            lambda: {"model": functional(12), "backbone": "eyes"},
            "trainable_blocks is 1, but the model has None",
        ),
        (
            {},
            lambda: {"model": keras.Sequential([keras.Input((8, 9, 3)), layers.Flatten()])},
            "square and RGB",
        ),
        (
            {},
            lambda: {"model": Net(12), "loss": "categorical_crossentropy"},
            "needs from_logits=True",
        ),
        (
            {},
            lambda: {"model": Softened(12), "loss": rk.losses.InteractionLoss()},
            "Leave the softmax out",
        ),
        ({}, lambda: {"loss": OwnSparse(from_logits=True)}, "takes class ids"),
        ({"model": "own-classifier"}, dict, "pass it as model="),
        ({}, lambda: {"model": compiled(functional(12), "adam", "bce")}, "needs from_logits=True"),
        (
            {},
            lambda: {"model": functional(12, "sigmoid"), "loss": rk.losses.InteractionLoss()},
            "Leave the sigmoid out",
        ),
        ({"pos_weight": 2}, lambda: {"loss": rk.losses.InteractionLoss(3)}, "pos_weight is 2"),
        ({"learning_rate": 0.5}, lambda: {"optimizer": "adam"}, "the optimizer has 0.001"),
        (
            {},
            lambda: {"model": rk.models.RelViT(functional(12), 3, "eyes")},
            "RelViT has 3 concepts",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    scenes, tmp_path, settings, parts, message
):
    with pytest.raises(rk.InputError, match=message):
        rk.train(scenes, tmp_path / "run", Settings(**settings), **parts())
    assert not (tmp_path / "run").exists()

"""A run says when an image is unlike any that it trained on."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import relvit_keras as rk
from relvit_keras.runs.familiar import _centres, _words_suit, fit_familiarity
from tests.helpers import save_colour_backbone, train


@pytest.fixture(scope="module")
def images(things, tmp_path_factory):
    """Twelve test scenes, and then three images of noise."""
    folder, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for number in range(3):
        blocks = Image.fromarray(255 * rng.integers(0, 2, (4, 4, 3), np.uint8))
        blocks.resize((40, 40), Image.Resampling.NEAREST).save(folder / f"{number}.png")
    return list(map(str, [*sorted(things.parent.glob("images/test_*")), *sorted(folder.iterdir())]))


@pytest.fixture(scope="module")
def frozen(things, tmp_path_factory):
    backbone = save_colour_backbone(tmp_path_factory.mktemp("backbone") / "colours.keras")
    flags = "--backbone", backbone, "--image-size", 16, "--trainable-blocks", 0
    return train(things, tmp_path_factory.mktemp("runs") / "frozen", *flags)


@pytest.fixture(scope="module")
def own(things, tmp_path_factory):
    pixels, backbone = keras.Input((16, 16, 3)), rk.backbones.from_preset("tiny_cnn", 16)
    pooled = keras.layers.GlobalMaxPooling1D()(backbone(keras.layers.Rescaling(-1, 255)(pixels)))
    model, folder = (
        keras.Model(pixels, keras.layers.Dense(3)(pooled)),
        tmp_path_factory.mktemp("own"),
    )
    return rk.train(things, folder, rk.training.Settings(epochs=1), model=model).folder.path


@pytest.mark.parametrize("kind", ["frozen", "own"])
def test_noise_is_unfamiliar_and_has_no_label(request, kind, images):
    run = rk.load_run(request.getfixturevalue(kind))
    found = run.predict(images)
    assert sum(x["unfamiliar"] for x in found[:12]) <= 1 and all(
        x["unfamiliar"] for x in found[12:]
    )
    assert all(bool(x["present"]) != x["unfamiliar"] for x in found)
    logits = run.model.predict_on_batch(run.source.pixels(images))
    assert [x["predictions"][0]["label"] for x in found] == [
        run.labels[n] for n in logits.argmax(1)
    ]


def test_another_model_does_not_use_the_file(relvit, frozen, own, images, tmp_path):
    assert "as the image is unfamiliar" in relvit("predict", frozen, images[-1])
    run = shutil.copytree(frozen, tmp_path / "run")
    shutil.copy(own / "familiar.safetensors", run)
    (found,) = rk.load_run(run).predict(images[-1])
    assert found["present"] and found["unfamiliar"] is False


def test_each_rows_group_is_left_out_of_its_centres():
    features = np.random.default_rng(0).normal(size=(9, 5))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    targets, units = np.eye(4, dtype=bool)[[0, 0, 0, 1, 1, 1, 3, 3, 3], :3], list("ppqqrstuv")
    members = [range(3), range(3, 6), range(6), range(6, 9)]  # Two pairs, a new one, and none.
    centres, cosines = _centres(features, targets, ["a:x", "b:y", "a:y"], units)
    for row, cosine in enumerate(cosines):
        others = [features[[n for n in own if units[n] != units[row]]].mean(0) for own in members]
        assert cosine == pytest.approx(1 - cdist(features[[row]], others, "cosine").min())
    assert len(centres) == 4


def test_words_judge_only_where_they_mean_something():
    words, targets = np.eye(3), np.eye(3, dtype=bool)
    assert _words_suit(words, words, targets)
    assert not _words_suit(words, words[[1, 2, 0]], targets)
    assert not _words_suit(words[[0, 0, 2]], words, targets)
    assert _words_suit(words, words[[1, 0]], targets[:2])


@pytest.mark.parametrize("seen", [60, 59])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_label_whose_name_means_nothing_is_not_turned_away(is_known, seen):
    rng, labels = np.random.default_rng(0), [f"label {n}" for n in range(60)]
    looks = rng.normal(size=(60, 64))
    features = np.repeat(looks, 10, axis=0) + rng.normal(size=(600, 64)) / 2
    rows = [rk.data.Record(f"{n}.png", (labels[n // 10],), (), "train") for n in range(600)]
    words = looks if is_known else np.r_[rng.normal(size=(1, 64)), looks[1:]]
    known, are_words = fit_familiarity(features[: 10 * seen], rows[: 10 * seen], labels, words)
    assert are_words == (is_known or seen < 60)
    assert keras.ops.convert_to_numpy(known.is_unfamiliar(features[:10])).mean() < 0.5
    others = rng.normal(size=(100, 64))
    assert keras.ops.convert_to_numpy(known.is_unfamiliar(others)).mean() > 0.9


@pytest.mark.quick_on("tensorflow")
@pytest.mark.parametrize(("kind", "format"), [("own", "savedmodel"), ("frozen", "litert")])
def test_an_export_says_so_too(request, kind, format, images, tmp_path):
    import tensorflow as tf

    from relvit_keras.serving import litert

    run = rk.load_run(request.getfixturevalue(kind))
    folder, expected = run.export(tmp_path, format=format), run.predict(images)
    if format == "litert":
        model = litert.load(folder / "model.tflite")
        found = [model({"image": x[None]})["unfamiliar"][0] for x in run.source.pixels(images)]
    else:
        loaded = tf.saved_model.load(str(folder))
        files = tf.constant([Path(image).read_bytes() for image in images])
        reply = loaded.signatures["serving_default"](image_bytes=files)
        found = reply["unfamiliar"].numpy().tolist()
        assert reply["present"].numpy().any(axis=1).tolist() == [not x for x in found]
    assert found == [x["unfamiliar"] for x in expected] and any(found)

import numpy as np
import pytest
from scipy.special import expit, softmax

import relvit_keras as rk
from relvit_keras.models import InteractionClassifier
from tests.helpers import random_batch, small_backbone, to_numpy

PAIRS = ["hold:dog", "ride:dog", "ride:horse", "wash:car"]
IMAGES = random_batch()[0]["image"]


def with_class_token():
    return rk.backbones.Backbone(small_backbone(), std=(1 / 255,) * 3, prefix_tokens=1)


def test_factored_scores_are_products_of_verb_and_object():
    model = InteractionClassifier(small_backbone(), PAIRS)
    model.build(IMAGES.shape)
    dense = model.scorer.dense
    dense.kernel.assign(np.zeros(dense.kernel.shape))

    hold, ride, wash, car, dog, horse = units = [-1.0, 2.0, 0.5, -3.0, 1.5, 0.0]
    dense.bias.assign(units)
    expected = expit([hold, ride, ride, wash]) * expit([dog, dog, horse, car])
    np.testing.assert_allclose(expit(to_numpy(model(IMAGES))[0]), expected, atol=1e-6)

    # Where the product rounds to 0 or 1, its logit must still be right.
    dense.bias.assign([-200.0, 200.0, 0.0, 0.0, -200.0, 300.0])
    np.testing.assert_allclose(to_numpy(model(IMAGES))[0, :3], [-400, -200, 200], atol=1e-3)


def test_exclusive_pairs_share_a_softmax_over_verbs_and_one_over_objects(tmp_path):
    pairs = [f"{verb}:{thing}" for verb in ("hold", "ride") for thing in ("car", "dog", "horse")]
    model = InteractionClassifier(small_backbone(), pairs, exclusive=True)
    model.build(IMAGES.shape)
    dense, verbs, objects = model.scorer.dense, [-1.0, 2.0], [-3.0, 1.5, 0.0]
    dense.kernel.assign(np.zeros(dense.kernel.shape))
    dense.bias.assign(verbs + objects)
    model.save(tmp_path / "model.keras")
    logits = to_numpy(rk.load_model(tmp_path / "model.keras")(IMAGES))[0]
    expected = np.outer(softmax(verbs), softmax(objects)).ravel()
    np.testing.assert_allclose(softmax(logits), expected, atol=1e-6)


def test_head_follows_the_labels():
    assert InteractionClassifier(small_backbone(), PAIRS).head == "factored"
    assert InteractionClassifier(small_backbone(), [*PAIRS, "12:30:00"]).head == "flat"
    flat = InteractionClassifier(small_backbone(), PAIRS, head="flat")
    assert tuple(flat({"image": IMAGES}).shape) == (4, 4)
    assert flat.scorer.dense.units == 4
    with pytest.raises(ValueError, match="needs every label as verb:object, and 'cat' is not"):
        InteractionClassifier(small_backbone(), ["ride:dog", "cat"], head="factored")


@pytest.mark.parametrize("pooling", ["max", "mean", "class", "class+mean"])
def test_pooling_keeps_the_class_token_apart(pooling):
    backbone = with_class_token()
    tokens = to_numpy(backbone.extractor(IMAGES)).reshape(4, 4, 6)
    parts = {"max": tokens[:, 1:].max(1), "mean": tokens[:, 1:].mean(1), "class": tokens[:, 0]}
    expected = np.concatenate([parts[name] for name in pooling.split("+")], axis=1)
    model = InteractionClassifier(backbone, PAIRS, pooling=pooling)
    np.testing.assert_allclose(to_numpy(model.embed(IMAGES)), expected, atol=1e-5)


def test_class_pooling_needs_a_class_token():
    assert InteractionClassifier(small_backbone(), PAIRS).pooling == "max"
    with pytest.raises(ValueError, match="needs a class token"):
        InteractionClassifier(small_backbone(), PAIRS, pooling="class")


def test_survives_saving(tmp_path):
    model = InteractionClassifier(with_class_token(), PAIRS, pooling="class")
    expected = model.predict({"image": IMAGES}, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = rk.load_model(tmp_path / "model.keras")
    assert (loaded.labels, loaded.head, loaded.pooling) == (PAIRS, "factored", "class")
    np.testing.assert_allclose(loaded.predict(IMAGES, verbose=0), expected, atol=1e-6)

"""Which labels are `present`, with no flag."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from scipy.special import logit

import relvit_keras as rk
from relvit_keras.data.tables.records import multi_hot
from relvit_keras.serving.spec import make_spec
from tests.helpers import small_backbone, train

LABELS = ["a", "b", "c", "d", "e", "rare"]


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    """Every row has two labels."""
    images = sorted(scenes.parent.glob("images/*.png"))
    cells = [f"{'aabcd'[n % 5]}|{'e' if n % 9 else 'rare'}" for n in range(len(images))]
    lines = [f"{x},{cells[n]},{('train', 'val')[n % 2]}" for n, x in enumerate(images)]
    (table := scenes.with_name("two.csv")).write_text("\n".join(["image,labels,split", *lines]))
    flags = "--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 1
    return train(table, tmp_path_factory.mktemp("runs") / "run", *flags)


def scoring(folder, of_true, of_false):
    """The run, as though its model gave its rows' labels these logits, give or take."""
    run = rk.load_run(folder)
    rows = run.rows.rows("val")
    logits = np.where(multi_hot(rows, LABELS), of_true, of_false)
    logits = logits + np.random.default_rng(0).normal(0, 0.1, logits.shape)
    by_pixels = {
        run.source.pixels([row.image]).tobytes(): x for row, x in zip(rows, logits, strict=True)
    }
    run.forward = lambda batch: np.array([by_pixels[x.tobytes()] for x in batch["image"]])
    run.folder.familiar.unlink(missing_ok=True)
    run.forward_with_features = lambda batch: (None, np.zeros((1, 0)))  # So all are familiar.
    return run, rows


def is_right(run, rows):
    results = run.predict([row.image for row in rows])
    return [tuple(result["present"]) for result in results] == [row.labels for row in rows]


def test_training_ends_with_thresholds_which_rare_labels_share(trained):
    stored = json.loads((trained / "thresholds.json").read_text())
    values = {label: found["threshold"] for label, found in stored["classes"].items()}
    assert stored["classes"]["e"]["positives"] >= 20
    assert stored["shared"]["labels"] == ["a", "b", "c", "d", "rare"]
    assert values.pop("e") not in values.values() and len(set(values.values())) == 1


def test_the_positive_weight_is_allowed_for_with_thresholds_or_none(trained, tmp_path):
    run, rows = scoring(shutil.copytree(trained, tmp_path / "run"), logit(0.99), logit(0.6))
    run.folder.thresholds.unlink()
    assert is_right(run, rows)
    run.record_metrics()
    assert run.folder.thresholds.exists() and is_right(run, rows)


def test_a_softmax_passes_several_labels(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "run.json").write_text(
        (folder / "run.json").read_text().replace("sigmoid", "softmax")
    )
    run, rows = scoring(folder, 4, 0)
    run.folder.thresholds.unlink()
    assert is_right(run, rows)
    run.calibrate()
    assert is_right(run, rows)


def test_thresholds_that_were_asked_for_outlast_the_final_scores(trained, tmp_path):
    run = rk.load_run(shutil.copytree(trained, tmp_path / "run"))
    run.calibrate(recall=0.9)
    run.record_metrics()
    assert json.loads(run.folder.thresholds.read_text())["wanted"]["recall"] == 0.9


def test_a_models_own_export_follows_its_loss():
    def spec(loss=None, **options):
        model = rk.models.InteractionClassifier(small_backbone(), ["a", "b"], **options)
        model.build((None, 8, 8, 3))
        if loss:
            model.compile("sgd", loss)
        found = make_spec(model, image_size=8)
        return found.activation, found.thresholds.values[0]

    assert spec(rk.losses.InteractionLoss(3)) == ("sigmoid", 0.75)
    assert spec("binary_crossentropy") == ("sigmoid", 0.5)
    assert spec() == ("sigmoid", 10 / 11)
    assert spec(exclusive=True) == ("softmax", 0.5)


def test_scoring_keeps_a_few_bytes_for_each_row_and_label(trained, tmp_path):
    folder, labels = shutil.copytree(trained, tmp_path / "run"), [*LABELS, *map(str, range(2000))]
    run = rk.load_run(folder)
    run.labels, rows = labels, run.rows.rows("val") * 30
    run.manifest = replace(run.manifest, model=replace(run.manifest.model, activation="softmax"))
    outputs = enumerate(np.random.default_rng(0).normal(size=(len(rows), len(labels))))
    with patch.object(type(run.task), "outputs", lambda *_: outputs):
        tracemalloc.start()
        run.task.score(run, rows, run.source, "")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 * len(rows) * len(labels)

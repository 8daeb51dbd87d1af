"""Predictions and features, out of the command."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import relvit_keras as rk
from relvit_keras.cli.spreadsheet import as_text
from relvit_keras.data import queries
from tests.helpers import train


@pytest.fixture
def photos(scenes, tmp_path):
    """A folder of five photos, one of them deeper, and the photos' paths in order."""
    (tmp_path / "photos" / "more").mkdir(parents=True)
    (tmp_path / "photos" / "README.txt").write_text("Not a photo.")
    paths = [
        tmp_path / "photos" / name for name in ("a.png", "b.png", "c.png", "more/d.png", "z.png")
    ]
    for row, path in zip(rk.data.load_table(scenes).records, paths, strict=False):
        shutil.copy(row.image, path)
    return tmp_path / "photos", list(map(str, paths))


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(queries, "_ROWS_IN_A_PART", 2)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_becomes_a_spreadsheet(relvit, photo_run, photos, small_parts, tmp_path):
    folder, paths = photos
    out = tmp_path / "new" / "out.csv"
    command = "predict", photo_run, folder, "--top", 2, "--csv", out
    assert "Wrote 5 rows" in relvit(*command)
    results, rows = relvit(*command, "--json"), read_csv(out)
    assert [row["image"] for row in rows] == [result["image"] for result in results] == paths
    assert list(rows[0]) == [
        "image",
        "label",
        "score",
        "label_2",
        "score_2",
        "present",
        "unfamiliar",
    ]
    run = rk.load_run(photo_run)
    for row, path in zip(rows, paths, strict=True):
        best, second = run.predict(path, top=2)[0]["predictions"]
        assert (row["label"], row["label_2"]) == (best["label"], second["label"])
        assert float(row["score_2"]) == pytest.approx(second["score"], abs=1e-5)


def test_answers_become_one_too(relvit, question_run, photos, tmp_path):
    flags = "--question", "=Is it red, or not?", "--top", 1, "--csv", tmp_path / "out.csv"
    relvit("predict", question_run, photos[0], *flags)
    assert [row["question"] for row in read_csv(tmp_path / "out.csv")] == [
        "'=Is it red, or not?"
    ] * 5


def test_no_other_file_is_written_over(relvit, photo_run, photos, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("image,label\na.png,cat\n")
    printed = relvit("predict", photo_run, photos[0], "--csv", labels, status=1)
    assert "holds no earlier predictions" in printed and "cat" in labels.read_text()
    relvit("predict", photo_run, photos[0], "--csv", own := tmp_path / "own.csv")
    assert "being read" in relvit("predict", photo_run, "--table", own, "--csv", own, status=1)


@pytest.mark.parametrize(
    "text",
    ["=1+1", "+x", "-x", "@x", "\tx", " =x", "'x", "#N/A", "007", "1.0", "1e5", "1/2", "3-4", "1:2",
     "5%", "$5", "(5)", "SEPT2", "2 May", "9 pm", "2024-01-02T03:04", "TRUE", "123456789012"],
)  # fmt: skip
def test_text_that_a_spreadsheet_would_change_is_marked(text):
    assert as_text(text) == f"'{text}"


@pytest.mark.parametrize(
    "text", ["cat", "ride:horse", "may", "12", "0", "4x4", "T1", "A320", "1.jpg", "café", ""]
)
def test_other_text_is_left_as_it_is(text):
    assert as_text(text) == text


def test_results_are_printed_as_they_come(relvit, photo_run, photos, small_parts):
    folder, paths = photos
    (folder / "z.png").write_text("broken")
    printed = relvit("predict", photo_run, folder, status=1)
    assert printed.index(paths[3]) < printed.index("z.png: not an image")


def test_bad_images_are_passed_over_on_request(relvit, photo_run, photos, small_parts, tmp_path):
    folder, paths = photos
    for name in ("a.png", "b.png", "z.png"):
        (folder / name).write_text("broken")
    command = "predict", photo_run, folder, tmp_path / "gone.png"
    assert "--skip-bad-images" in relvit(*command, status=1)
    printed = relvit(*command, "--skip-bad-images", "--csv", tmp_path / "out.csv")
    assert "passed over 3 images" in printed and "gone.png'): No such file" in printed
    assert [row["image"] for row in read_csv(tmp_path / "out.csv")] == paths[2:4]


def test_a_generator_is_not_read_ahead(photo_run, small_parts):
    def frames():
        for number in range(100):
            taken.append(number)
            yield np.full((8, 8, 3), np.nan if number == 2 else 9)

    taken, run = [], rk.load_run(photo_run)
    with pytest.raises(rk.InputError, match="NaN"):
        run.predict(frames())
    assert len(taken) == 4
    with pytest.warns(UserWarning, match=r"\('2'\): .*NaN"):
        results = run.predict(frames(), skip_bad_images=True)
    assert [result["image"] for result in results] == [0, 1, *range(3, 100)]


def test_features_are_those_that_the_head_sees(relvit, photo_run, photos, small_parts, tmp_path):
    folder, paths = photos
    (folder / "broken.png").write_text("broken")
    relvit("embed", photo_run, folder, "--out", tmp_path / "f.npy", "--skip-bad-images")
    assert json.loads((tmp_path / "f.images.json").read_text()) == paths
    features, run = np.load(tmp_path / "f.npy"), rk.load_run(photo_run)
    pixels = np.stack([rk.data.prepare_image(path, 32) for path in paths])
    logits = run.model.predict_on_batch({"features": features})
    np.testing.assert_allclose(logits, run.model.predict_on_batch(pixels), atol=1e-5)
    np.testing.assert_allclose(run.embed(Image.open(paths[1])), features[1:2], atol=1e-5)


def test_a_question_models_features_are_its_mean_token(question_run, photos):
    run = rk.load_run(question_run)
    pixels = np.stack([rk.data.prepare_image(path, 16, "squash") for path in photos[1]])
    tokens = run.model.backbone.predict_on_batch(pixels)
    np.testing.assert_allclose(run.embed(photos[0]), tokens.mean(axis=1), atol=1e-5)


def test_every_command_takes_the_flags_that_read_a_table(relvit, scenes, tmp_path):
    rows = rk.data.load_table(scenes, val_share=0).records
    names = ["valid" if n % 5 == 0 else row.split for n, row in enumerate(rows)]
    lines = [
        f"{row.image.rpartition('/')[2]},{'+'.join(row.labels)},{name}"
        for row, name in zip(rows, names, strict=True)
    ]
    (table := tmp_path / "odd.csv").write_text("\n".join(["shot,seen,lot", *lines]))
    flags = "--image-column", "shot", "--label-column", "seen", "--split-column", "lot"
    flags += "--label-separator", "+", "--images", scenes.parent / "images"
    small = "--backbone", "tiny_cnn", "--image-size", 16
    assert relvit("check", table, *flags, *small, "--json")["splits"]["valid"] == 15
    run = train(table, tmp_path / "run", *flags, *small, "--epochs", 1)
    scores = relvit("evaluate", run, table, *flags, "--json")
    assert list(scores) == ["valid", "test"]
    (logs,) = json.loads((run / "history.json").read_text())
    assert logs["val_map"] == pytest.approx(scores["valid"]["map"], abs=3)
    assert relvit("calibrate", run, table, *flags, "--json")["rows"] == 15
    assert len(relvit("predict", run, "--table", table, *flags, "--json")) == len(rows)
    relvit("split", table, *flags, "--out", tmp_path / "split.jsonl")
    assert "none is given" in relvit("evaluate", run, "--label-column", "seen", status=1)

"""`relvit audit`, on scenes with planted faults."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import relvit_keras as rk
from relvit_keras.runs.audit import judged
from tests.helpers import save_colour_backbone, train

WRONG = {"train_0003.png": "=box", "train_0020.png": "ball", "test_0001.png": "cone"}


@pytest.fixture(scope="module")
def faulty(things, tmp_path_factory):
    """Three wrong labels, and a test photo that is a training one, saved again as a JPEG."""
    folder = shutil.copytree(things.parent, tmp_path_factory.mktemp("faulty") / "data")
    lines = ["image,labels,split", "copy.jpg,ball,test"]
    for line in things.read_text().replace("box", "=box").splitlines()[1:]:
        image, label, split = line.split(",")
        lines.append(f"{image},{WRONG.get(image.removeprefix('images/'), label)},{split}")
    Image.open(folder / "images/train_0006.png").save(
        folder / "copy.jpg", quality=100, subsampling=0
    )
    (folder / "faulty.csv").write_text("\n".join(lines))
    return folder / "faulty.csv"


@pytest.fixture(scope="module")
def tuned(faulty):
    backbone = save_colour_backbone(faulty.with_name("colours.keras"))
    flags = "--backbone", backbone, "--image-size", 16, "--epochs", 1
    return train(faulty, faulty.with_name("run"), *flags)


def test_the_planted_faults_come_first(relvit, tuned, tmp_path):
    found = relvit("audit", tuned, "--json")
    first = {entry["image"].rpartition("/")[2]: entry["suggested"] for entry in found[:3]}
    assert [first[name] for name in WRONG] == ["ball", "cone", "=box"]
    twins = {x["image"].rpartition("/")[2]: x["duplicate_of"] for x in found if x["duplicate_of"]}
    assert twins["copy.jpg"].endswith("train_0006.png")

    relvit("audit", tuned, "--csv", path := tmp_path / "audit.csv")
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert len(rows) == len(found) and "'=box" in {row["suggested"] for row in rows}
    assert "copy.jpg (test) is nearly" in relvit("audit", tuned)
    relvit("report", tuned)
    page = (tuned / "report.html").read_text()
    assert "train_0020.png" in page.partition("Labels to check")[2].partition("<h2>")[0]
    assert "copy.jpg" in page.partition("Near-duplicates")[2]


def test_a_mistyped_label_is_found(things, tuned, tmp_path):
    (table := things.with_name("typo.csv")).write_text(things.read_text().replace("ball", "bal", 1))
    flags = "--backbone", rk.load_run(tuned).settings.backbone, "--image-size", 16
    run = rk.load_run(train(table, tmp_path, *flags, "--trainable-blocks", 0, "--folds", 3))
    assert (["bal"], "ball") in [(entry["labels"], entry["suggested"]) for entry in run.audit()]


def test_it_ignores_what_fine_tuning_learned(tuned):
    run = rk.load_run(tuned)
    expected = run.audit()
    for weight in run.model.weights:
        weight.assign(np.zeros(weight.shape))
    assert run.audit() == expected


def test_it_refuses_questions_and_spares_a_table(relvit, tuned, faulty, question_run):
    assert "audit is for labels" in relvit("audit", question_run, status=1)
    assert "holds no earlier audit" in relvit("audit", tuned, "--csv", faulty, status=1)


def test_a_missing_label_and_a_needless_one_count_alike():
    logits = np.log([9, 4, 1 / 3])  # Chances of 0.9, 0.8 and 0.25.
    assert judged(np.array([1, 0, 0], bool), logits, False) == (pytest.approx(0.2), [0, 1])
    assert judged(np.array([1, 1, 1], bool), logits, False) == (pytest.approx(0.25), [0, 1])
    assert judged(np.array([1, 1, 0], bool), logits, False)[1] is None
    assert judged(np.array([1, 1, 0], bool), logits, True)[1] is None


def test_in_a_cross_validated_run_two_training_images_count(faulty, tuned, tmp_path):
    (table := faulty.with_name("all.csv")).write_text(faulty.read_text().replace(",test", ",train"))
    flags = "--backbone", faulty.with_name("colours.keras"), "--image-size", 16
    found = rk.load_run(train(table, tmp_path, *flags, "--trainable-blocks", 0)).audit()
    twin = next(x["duplicate_of"] for x in found if x["image"].endswith("train_0006.png"))
    assert twin.endswith("copy.jpg")

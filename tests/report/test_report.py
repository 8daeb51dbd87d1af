import base64
import itertools
import json
import re
import shutil
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy.spatial.distance import pdist

import relvit_keras as rk
from relvit_keras.report.plots import worst_mistakes
from relvit_keras.report.sample import sample_of
from relvit_keras.report.tables import confusions, overfitting
from tests.helpers import to_numpy, train

HOSTILE = "<script>alert(1)</script> $x^$ & 漢"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def odd_run(scenes, tmp_path_factory):
    table = scenes.with_name("odd.csv")
    table.write_text(scenes.read_text().replace("box", HOSTILE), encoding="utf-8")
    flags = "--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 1, "--aux", "relvit"
    return train(table, tmp_path_factory.mktemp("runs") / "odd", *flags)


@pytest.fixture(scope="module")
def open_page():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet).new_page()
        events = []
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: events.append(message.text))
        page.on("request", lambda request: events.append(request.url))

        def visit(path):
            events.clear()
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield visit


def test_the_page_stands_alone_and_labels_stay_text(relvit, odd_run, open_page):
    assert relvit("report", odd_run, "--json") == {"path": str(odd_run / "report.html")}
    page = open_page(odd_run / "report.html")
    assert page.locator("h2").all_inner_texts() == [
        "Scores",
        "Training",
        "By class",
        "Precision and recall",
        "Confusions",
        "Worst mistakes",
        "The dictionary",
        "Features by concept",
        "Token matches",
        "Is the method at work?",
    ]
    test = json.loads((odd_run / "metrics.json").read_text())["test"]
    assert f"test\t{test['map']:.2f}\t{test['chance']:.2f}" in page.inner_text("body")
    assert f"On test, the mAP is {test['map']:.1f}." in page.inner_text(".verdict")
    page.get_by_text("By verb").click()
    above = np.mean([score for label, score in test["per_class"].items() if "above:" in label])
    assert re.search(rf"\nabove\t.*\t{above:.2f} \(3\)", page.inner_text("body"))
    page.get_by_text("All 12 as a table").click()
    assert f"on:{HOSTILE}" in page.inner_text("body")
    assert not page.locator("script").count()
    plot = base64.b64decode(page.get_by_alt_text("By class").get_attribute("src").split(",")[1])
    assert f"on:{HOSTILE}" in ElementTree.fromstring(plot).itertext()


def test_a_routed_runs_page_shows_its_routing(relvit, question_run, open_page, tmp_path):
    run = shutil.copytree(question_run, tmp_path / "run")
    assert "warning" not in relvit("report", run)
    page = open_page(run / "report.html")
    assert "Parse tree and routing" in page.locator("h2").all_inner_texts()
    assert all(f"reach one capsule, in layer {n}" in page.inner_text("body") for n in (1, 2))
    assert worst_mistakes(rk.load_run(run))[0].row.question in page.inner_text(".mistakes")


def test_a_plain_classifiers_page_shows_what_applies(relvit, things, open_page, tmp_path):
    table = things.with_name("rare.csv")
    table.write_text(
        things.read_text().replace("0.png,ball", "0.png,rare").replace(",test", ",train")
    )
    flags = "--backbone", "tiny_cnn", "--image-size", 16, "--trainable-blocks", 0, "--folds", 3
    relvit("report", run := train(table, tmp_path, *flags))
    page = open_page(run / "report.html")
    text, val = page.text_content("body"), json.loads((run / "metrics.json").read_text())["val"]
    for absent in ("en_core_web_sm", "method at work", "Token matches", "aux", "Training\n"):
        assert absent not in text
    assert "expect {:.1f} to {:.1f}".format(*val["interval"]) in text and "3 folds" in text
    assert min(val["per_class"], key=val["per_class"].get) == "rare" and val["few_rows"] == ["rare"]
    assert "The weakest class is" in text and "The weakest class is rare" not in text
    assert (
        rk.report.plot_scores(rk.load_run(run)).axes[0].get_yticklabels()[-1].get_text() == "rare"
    )
    box = json.loads((run / "thresholds.json").read_text())["classes"]["box"]
    assert f"{box['precision']:.2f}\t{box['recall']:.2f}" in page.inner_text(".thresholds")


@pytest.mark.parametrize(("own", "overfits"), [(99, True), (62, False)])
def test_it_remarks_on_overfitting(odd_run, tmp_path, own, overfits):
    run = shutil.copytree(odd_run, tmp_path / "run")
    (run / "history.json").write_text(json.dumps([{"epoch": 1, "map": own, "val_map": 60}]))
    assert ("was 99.0 on the training rows" in overfitting(rk.load_run(run))) == overfits


def test_a_page_says_what_it_lacks(relvit, odd_run, tmp_path):
    run = shutil.copytree(odd_run, tmp_path / "run")
    (run / "checkpoint.safetensors").unlink()
    rows = run / "rows.jsonl"
    rows.write_text(rows.read_text().replace("/images/", "/gone/"))
    assert "the report lacks its mistakes" in relvit("report", run)
    page = (run / "report.html").read_text()
    assert "Not shown: dictionary" in page and "No such file" in page and "<h2>Training" in page
    assert str(tmp_path.parent) not in page and "checkpoint.safetensors" in page


@pytest.mark.parametrize("kinds", [1, 2])
def test_identical_held_out_photos_get_a_report(relvit, tmp_path, kinds):
    rows = ["image,label,split"]
    for number in range(8 + 6):
        split, colour = (
            ("train", 100 + number) if number < 8 else ("val", 37 * (1 + number % kinds))
        )
        Image.new("RGB", (16, 16), (colour, 90, 200)).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{'ab'[number % 2]},{split}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    flags = "--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 1, "--batch-size", 8
    relvit("report", run := train(tmp_path / "table.csv", tmp_path / "run", *flags))
    assert ("<h2>Features by concept" in (run / "report.html").read_text()) == (kinds > 1)


def test_a_benchmarks_class_lists_are_shown(relvit, odd_run, open_page, tmp_path):
    run = shutil.copytree(odd_run, tmp_path / "run")
    scores = {"test": {"map": 31.0, "map_rare": None, "map_unseen_easy": 11.25}}
    (run / "metrics.json").write_text(json.dumps(scores))
    relvit("report", run)
    assert "test: unseen easy\t11.25" in open_page(run / "report.html").inner_text("body")


def test_the_plots_show_the_runs_own_figures(odd_run):
    run = rk.load_run(odd_run)
    (history,) = json.loads((odd_run / "history.json").read_text())
    curves = rk.report.plot_losses(run).axes[0].lines
    assert [line.get_ydata()[0] for line in curves] == [history["task_loss"], history["val_loss"]]
    bars = rk.report.plot_dictionary(run).axes[0].patches
    assert [bar.get_height() for bar in bars] == [4] * 12  # One epoch of four rows a class.
    points = rk.report.plot_features(run).axes[0].collections
    assert [len(group.get_offsets()) for group in points] == [0] + [2] * 12
    assert isinstance(rk.report.plot_mistakes(run), Figure)
    with pytest.raises(rk.InputError, match="no capsules"):
        rk.report.plot_routing(run)


def test_mistakes_and_cosines_follow_from_the_models_outputs(odd_run):
    run = rk.load_run(odd_run)
    rows = [
        row for row in rk.data.load_table(odd_run / "rows.jsonl").records if row.split != "train"
    ]
    gaps = {}
    for row, result in zip(rows, run.predict([row.image for row in rows], top=12), strict=True):
        scores = {guess["label"]: guess["score"] for guess in result["predictions"]}
        gaps[row.image] = max(scores.values()) - scores[row.labels[0]]
    pairs = Counter(
        (r.labels[0], x["predictions"][0]["label"])
        for r, x in zip(rows, run.predict([r.image for r in rows]), strict=True)
    )
    listed = confusions(run)
    assert listed and all(
        a != b and (count, total) == (pairs[a, b], 2) for a, b, count, total in listed
    )
    found = [gaps[mistake.row.image] for mistake in worst_mistakes(run, 5)]
    assert found == pytest.approx(sorted(gaps.values(), reverse=True)[:5], abs=1e-6)

    pixels = np.stack([rk.data.prepare_image(row.image, 16) for row in rows])
    pooled = to_numpy(run.model.backbone(pixels)).max(axis=1)
    cosines = 1 - pdist(pooled - pooled.mean(axis=0), "cosine")
    same = np.array([a.labels == b.labels for a, b in itertools.combinations(rows, 2)])
    measured = rk.report.measure(run)
    assert measured["same_concept_cosine"] == pytest.approx(cosines[same].mean(), abs=1e-3)
    assert measured["other_concept_cosine"] == pytest.approx(cosines[~same].mean(), abs=1e-3)


def test_words_are_measured_as_the_routing_sends_them(question_run):
    run = rk.load_run(question_run)
    shown = set().union(*sample_of(run).concepts.values())
    assert shown and shown <= set(run.rows.concepts)  # The dictionary's, and not the answers.
    assert isinstance(rk.report.plot_routing(run, run.rows.records[0].image, "Why?"), Figure)
    first = run.model.routed_feed_forward[0].capsules
    first.strength = 0
    first.unary_logits.bias.assign(1e4 * np.eye(first.num_capsules)[0])  # All to one capsule.
    measured = rk.report.measure(run)
    assert (measured["same_group_routed"], measured["other_group_routed"]) == (1, 1)

    first.strength = 5
    first.unary_logits.bias.assign(np.zeros(first.num_capsules))
    measured = rk.report.measure(run)
    assert measured["same_group_routed"] > measured["other_group_routed"]


def test_words_are_followed_through_every_layer(question_run, monkeypatch):
    # Three words and padding. The tree joins words 0 and 1, keeps them so, and then joins all.
    layout = np.array([[[1, 1, 2, -1], [1, 1, 2, -1], [2, 2, 2, -1]]])
    first = np.eye(3)[[2, 0, 1, 2]] * [[1], [1], [1], [0]]  # Each word has its own capsule.
    second = np.eye(3)[[1, 0, 1]]  # Those of words 0 and 1 merge.
    third = np.eye(3)
    layers = [routing[None, None] for routing in (first, second, third)]
    monkeypatch.setattr("relvit_keras.report.measurements.routings", lambda *_: (layout, layers))
    measured = rk.report.measure(rk.load_run(question_run))
    assert {key: value for key, value in measured.items() if "routed" in key} == {
        "same_group_routed": 0,
        "other_group_routed": 0,
        "same_group_routed_2": 1,
        "other_group_routed_2": 0,
        "same_group_routed_3": pytest.approx(1 / 3),
    }

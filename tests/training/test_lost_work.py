"""Ways in which a trained run could be spoiled, or cut off from its data."""

import json
import shutil

import keras
import pytest

import relvit_keras as rk
from relvit_keras.training import RunRecorder
from tests.helpers import SHORT_FLAGS, assert_same_checkpoint, small_backbone, train
from tests.snapshots import copied_after_one_epoch

QUICK = "--backbone", "tiny_cnn", "--image-size", 16, "--aux", "none"
CHECKPOINT = "checkpoint.safetensors"


@pytest.fixture
def run(untouched, tmp_path):
    return shutil.copytree(untouched, tmp_path / "run")


def stamp(path):
    return path.stat().st_mtime_ns, path.read_bytes()


def test_a_finished_run_without_its_checkpoint_is_left_alone(relvit, run, scenes):
    (run / CHECKPOINT).unlink()
    before, scores = stamp(run / "model.keras"), json.loads((run / "metrics.json").read_text())
    (run / "metrics.json").unlink()
    found = relvit("train", scenes, "--out", run, *SHORT_FLAGS, "--resume", "--json")
    assert stamp(run / "model.keras") == before
    assert found["test"]["map"] == pytest.approx(scores["test"]["map"])


def test_so_are_the_runs_of_a_comparison(relvit, compared, tmp_path):
    out = shutil.copytree(compared.folder, tmp_path / "out", ignore=lambda *_: ["seed-1"])
    command = *compared.command, "--out", out, "--seeds", 1, "--json"
    result = relvit(*command)
    for path in tmp_path.rglob(CHECKPOINT):
        path.unlink()
    before = {path: stamp(path) for path in tmp_path.rglob("model.keras")}
    assert relvit(*command) == result
    assert len(before) == 2 and before == {path: stamp(path) for path in before}


def test_an_unfinished_one_does_not_start_over(relvit, unfinished, scenes, tmp_path):
    run = shutil.copytree(unfinished, tmp_path / "run")
    command = "train", scenes, "--out", run, *SHORT_FLAGS, "--resume"
    (run / CHECKPOINT).unlink()
    before = stamp(run / "model.keras")
    assert "would replace its trained model" in relvit(*command, status=1)
    assert stamp(run / "model.keras") == before


def test_stored_features_come_from_the_runs_own_weights(
    relvit, question_scenes, tmp_path, monkeypatch
):
    flags = *QUICK, "--trainable-blocks", 0, "--epochs", 2
    with copied_after_one_epoch(tmp_path / "whole", tmp_path / "run"):
        whole = train(question_scenes, tmp_path / "whole", *flags)
    command = "train", question_scenes, "--out", tmp_path / "run", *flags, "--resume"
    # Another backend draws other weights from the same seed.
    seed = keras.utils.set_random_seed
    monkeypatch.setattr(keras.utils, "set_random_seed", lambda number: seed(number + 1))
    relvit(*command)
    assert_same_checkpoint(tmp_path / "run", whole)


def test_a_script_that_stored_them_from_other_weights_is_refused(question_scenes, tmp_path):
    table = rk.data.load_table(question_scenes)

    def fit(seed, epochs):
        keras.utils.set_random_seed(seed)
        backbone = rk.backbones.from_preset("tiny_cnn", 16, trainable_blocks=0)
        words = rk.language.build_vocabulary(table.questions("train"))
        model = rk.models.MCAN.from_preset("small", backbone, words, table.labels)
        model.compile("adam", rk.losses.AnswerLoss(), metrics=[rk.metrics.AnswerAccuracy()])
        shared = {"encoder": model.encoder, "features": rk.data.store_features(backbone, table, 16)}
        data, val = (rk.data.batches(table, split, 16, 64, **shared) for split in ("train", "val"))
        settings = rk.training.Settings(epochs=2, batch_size=64)
        recorder = RunRecorder(tmp_path, table, settings, resume=True)
        span = {"initial_epoch": recorder.epochs.start, "epochs": epochs}
        model.fit(data, validation_data=val, callbacks=[recorder], verbose=0, shuffle=False, **span)

    fit(seed=0, epochs=1)
    with pytest.raises(ValueError, match="'features' from other weights"):
        fit(seed=1, epochs=2)


def test_a_replaced_backbone_file_is_noticed_and_changes_nothing(relvit, scenes, tmp_path):
    small_backbone(16).save(file := tmp_path / "backbone.keras")
    flags = "--backbone", file, "--image-size", 16, "--aux", "none", "--epochs", 2
    with copied_after_one_epoch(tmp_path / "whole", tmp_path / "run"):
        whole = train(scenes, tmp_path / "whole", *flags)
    command = "train", scenes, "--out", tmp_path / "run", *flags, "--resume"
    other = small_backbone(16)
    other.layers[-1].activation = keras.activations.relu  # No checkpoint would undo this.
    other.save(file)
    assert f"{file} has been replaced since" in relvit(*command)
    assert_same_checkpoint(tmp_path / "run", whole)


@pytest.fixture(scope="module")
def left_behind(scenes, tmp_path_factory):
    """The folder of a finished run, and its table in the place that it has since been moved to."""
    folder = tmp_path_factory.mktemp("moved")
    data = shutil.copytree(scenes.parent, folder / "old")
    run = train(data / scenes.name, folder / "run", *QUICK, "--epochs", 1)
    rk.load_run(run).calibrate()
    return run, data.rename(folder / "new") / scenes.name


@pytest.fixture
def moved(left_behind, tmp_path):
    run, table = left_behind
    return shutil.copytree(run, tmp_path / "run"), table


def test_a_finished_run_follows_its_images(relvit, moved):
    run, table = moved
    before = stamp(run / "model.keras")
    relvit("train", table, "--out", run, *QUICK, "--epochs", 1, "--resume")
    assert relvit("evaluate", run, "--json")["test"]["rows"] == 12
    assert stamp(run / "model.keras") == before


def test_calibrate_and_report_take_the_table_in_its_new_place(relvit, moved, tmp_path):
    run, table = moved
    before = json.loads((run / "thresholds.json").read_text())
    assert "No such file" in relvit("calibrate", run, status=1)
    assert relvit("calibrate", run, table, "--json")["classes"] == before["classes"]
    printed = relvit("report", run, table, "--out", page := tmp_path / "pages" / "new.html")
    assert "No such file" not in printed + page.read_text()
    assert "data:image/png" in page.read_text() and not (run / "report.html").exists()


def test_new_rows_calibrate_a_run_and_its_own_training_rows_do_not(relvit, run, scenes, tmp_path):
    new = rk.data.draw_scenes(tmp_path / "new", {"train": 9}, size=40, seed=5)
    rows = [*rk.data.load_table(new).records, *rk.data.load_table(scenes).rows("train")]
    lines = [f"{row.image},{'|'.join(row.labels)}" for row in rows]
    (table := tmp_path / "more.csv").write_text("\n".join(["image,labels", *lines]))
    assert relvit("calibrate", run, table, "--json")["rows"] == 9


def test_thresholds_belong_to_the_model_that_they_were_chosen_for(run, scenes, tmp_path):
    opened = rk.load_run(run)
    opened.calibrate()
    better = rk.load_model(run / "model.keras")
    better.set_weights([weight + 0.1 for weight in better.get_weights()])
    better.save(run / "model.keras")  # As a run that is still training does.
    before = stamp(run / "thresholds.json")
    with pytest.raises(ValueError, match="Calibrate again once it has finished"):
        opened.calibrate(recall=0.5)
    assert stamp(run / "thresholds.json") == before

    rk.load_run(run).calibrate(recall=1)
    with pytest.warns(UserWarning, match="left unused"):
        assert len(opened.predict(opened.rows.records[0].image)[0]["present"]) == 1

"""The image size of a run, and the positions that it keeps."""

import json
import shutil

import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.backbones import positions
from relvit_keras.cli.arguments import parse_arguments
from relvit_keras.runs.folder import RunFolder
from relvit_keras.runs.migrate import as_comparison_began
from relvit_keras.settings import from_flags
from relvit_keras.training import Settings
from relvit_keras.training.spec import Parts, RunSpec
from relvit_keras.training.train import launch
from tests.backbones.checkpoints import save_checkpoint
from tests.helpers import assert_same_checkpoint, train
from tests.snapshots import copied_after_one_epoch


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    save_checkpoint("siglip", folder := tmp_path_factory.mktemp("siglip"))
    return str(folder)


@pytest.fixture(scope="module")
def flags(siglip):
    return "--backbone", siglip, "--image-size", 16, "--epochs", 2


@pytest.fixture(scope="module")
def earlier(flags, scenes, tmp_path_factory):
    """A finished run and an `unfinished` one, with the bicubic positions of format 1."""
    folder = tmp_path_factory.mktemp("earlier")
    run, unfinished = folder / "run", folder / "unfinished"
    with pytest.MonkeyPatch.context() as patch, copied_after_one_epoch(run, unfinished):
        patch.setattr(positions, "is_much_smaller", lambda *_: False)
        train(scenes, run, *flags)
    return folder


def as_format_1(run, **changes):
    manifest = json.loads((run / "run.json").read_text())
    del manifest["settings"]["mirror"], manifest["given"]
    manifest["settings"] |= changes
    manifest["model"]["decided"].append("stored_views")
    (run / "run.json").write_text(json.dumps(manifest | {"format_version": 1}))


def positions_of(backbone):
    return backbone.extractor.encoder.embedding.position_embedding.embeddings.numpy()


def test_a_run_takes_its_checkpoints_size_unless_one_is_given(siglip, scenes, relvit, tmp_path):
    run = rk.load_run(train(scenes, tmp_path / "run", "--backbone", siglip, "--epochs", 0))
    assert run.settings.image_size == run.model.backbone.image_size == 32
    assert relvit("check", scenes, "--backbone", siglip, "--json")["dictionary"]["tokens"] == 16

    typed = parse_arguments(["train", "t", "--out", "o", "--backbone", siglip, "--image-size=224"])
    for given in (from_flags(vars(typed)), Settings(backbone=siglip, image_size=224)):
        assert given.for_table(run.rows).image_size == 224


def test_an_earlier_run_resumes_at_the_default_size_of_its_day(earlier, siglip, scenes, tmp_path):
    as_format_1(run := shutil.copytree(earlier / "unfinished", tmp_path / "run"), image_size=224)
    settings, table = Settings(backbone=siglip, epochs=2), rk.data.load_table(scenes)
    assert rk.training.Experiment(run, table, settings, resume=True).settings.image_size == 224
    assert as_comparison_began(settings, table, [RunFolder(run)]).image_size == 224


@pytest.mark.parametrize("has_model", [True, False])
def test_an_earlier_run_resumes_on_its_positions(earlier, siglip, scenes, has_model, tmp_path):
    run = shutil.copytree(earlier / "unfinished", tmp_path / "run")
    if not has_model:  # It is then built anew, as a script's model is.
        (run / "model.keras").unlink()
    settings = Settings(backbone=siglip, image_size=16, epochs=2)
    launch(RunSpec.resolve(run, rk.data.load_table(scenes), settings, resume=True, parts=Parts()))
    assert_same_checkpoint(run, earlier / "run")


def test_an_earlier_run_lends_its_positions(earlier, siglip, scenes, tmp_path):
    run = rk.load_run(earlier / "run")
    kept = positions_of(run.model.backbone)
    assert not np.allclose(kept, positions_of(rk.backbones.from_preset(siglip, 16)), atol=0.01)
    child = rk.load_run(train(scenes, tmp_path, "--init-from", run.folder.path, "--epochs", 1))
    np.testing.assert_array_equal(positions_of(child.model.backbone), kept)
    asked = run.with_labels(["a fox", "a box"])
    np.testing.assert_array_equal(positions_of(asked.model.backbone), kept)


def test_an_earlier_comparison_gets_no_run_with_other_positions(earlier, siglip, scenes, tmp_path):
    as_format_1(shutil.copytree(earlier / "run", tmp_path / "a" / "seed-0"))
    settings = Settings(backbone=siglip, image_size=16, epochs=2)
    with pytest.raises(rk.InputError, match="now has other position embeddings at 16 px"):
        rk.training.compare(rk.data.load_table(scenes), {"a": settings, "b": settings}, tmp_path)


def test_a_text_head_is_refused_a_lone_label(flags, scenes, relvit, tmp_path):
    images = sorted(scenes.parent.glob("images/*.png"))[:24]
    lines = [f"{image},{'box' * (number % 2)}" for number, image in enumerate(images)]
    (table := tmp_path / "one.csv").write_text("\n".join(["image,labels", *lines]))
    flags, text = (*flags, "--unlabelled", "negative"), ("--head", "text")
    refusal = relvit("train", table, "--out", tmp_path / "run", *flags, *text, status=1)
    assert "would score 1.0 on every image" in refusal
    run = rk.load_run(train(table, tmp_path / "run", *flags))
    assert len({x["predictions"][0]["score"] for x in run.predict(images[:3])}) == 3

"""When RelViT trains unasked, and in which form."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import relvit_keras as rk
from relvit_keras.cli.arguments import parse_arguments
from relvit_keras.settings import from_flags, with_defaults
from relvit_keras.training import Settings


def resolved(table, flags):
    arguments = parse_arguments(["train", str(table), "--out", "run", *flags.split()])
    return with_defaults(from_flags(vars(arguments)), rk.data.load_table(table))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("none", None, None, None)),
        ("--view-loss", ("none", None, None, None)),
        ("--aux relvit", ("relvit", "dictionary", None, 1)),
        ("--aux relvit --backbone tiny_cnn", ("relvit", "mlp", "adaptive", 0.1)),
        ("--aux relvit --backbone mine.keras", ("relvit", "mlp", "adaptive", 0.1)),
        ("--aux esvit", ("esvit", "mlp", "adaptive", 0.1)),
        ("--aux-projection mlp", ("relvit", "mlp", "adaptive", 0.1)),
        ("--aux-weight 0.1", ("relvit", "dictionary", None, 0.1)),
        ("--queue-size 10", ("relvit", "dictionary", None, 1)),
        ("--aux-schedule adaptive", ("relvit", "mlp", "adaptive", 0.1)),
        ("--aux-schedule paper", ("relvit", "mlp", "paper", 0.1)),
        ("--symmetric --trainable-blocks 0", ("none", None, None, None)),
    ],
)
def test_labels_train_with_relvit_only_if_a_flag_asks(scenes, flags, expected):
    found = resolved(scenes, flags)
    assert (found.aux, found.aux_projection, found.aux_schedule, found.aux_weight) == expected
    assert found.view_loss == (flags == "--view-loss")


def test_a_change_of_projection_brings_its_own_defaults(scenes):
    table, filled = rk.data.load_table(scenes), resolved(scenes, "--aux relvit")
    for found in (
        with_defaults(replace(filled, aux_projection="mlp"), table),
        with_defaults(replace(filled, aux_schedule="adaptive"), table),
        with_defaults(filled, table, brings_weights=True),
        Settings().for_table(table),
    ):
        assert (found.aux_projection, found.aux_schedule) == ("mlp", "adaptive")
        assert (found.aux_weight, found.teacher_momentum) == (0.1, 0.999)


def test_questions_get_the_papers_heads_with_any_trainable_backbone(question_scenes):
    for flags in ("--backbone tiny_cnn", "--trainable-blocks 2"):
        found = resolved(question_scenes, flags)
        assert (found.aux, found.aux_projection, found.aux_schedule) == (
            "relvit",
            "mlp",
            "adaptive",
        )


def test_the_view_loss_needs_labels_and_a_backbone_that_trains(scenes, question_scenes):
    with pytest.raises(rk.InputError, match="view_loss is a setting of classifier"):
        resolved(question_scenes, "--view-loss")
    with pytest.raises(rk.InputError, match="view_loss needs a backbone that trains"):
        resolved(scenes, "--view-loss --trainable-blocks 0")


@pytest.mark.parametrize("mirror", [False, True])
def test_the_view_loss_sees_no_changed_colour_and_no_unasked_mirror_image(tmp_path, mirror):
    for number in range(40):
        pixels = np.zeros((16, 16, 3), "uint8")
        pixels[:, :8, 0] = 160 + number  # Red on the left.
        (tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / "ab"[number % 2] / f"{number}.png")
    table = rk.data.load_table(tmp_path / "photos")
    settings = Settings(epochs=1, mirror=mirror, skip_augmentations=("crop",))
    with rk.training.Experiment(tmp_path / "run", table, settings) as experiment:
        backbone = rk.backbones.from_preset("tiny_cnn", 16)
        classifier = rk.models.InteractionClassifier(backbone, table.labels)
        train, _ = experiment.batches(rk.models.RelViT(classifier, 2, mode="none", view_loss=True))
        views = np.concatenate([x["views"][:, 1] for x, _ in train]).astype(float)
    np.testing.assert_allclose(views[..., 1], views[..., 2], atol=1)
    redness = (views[..., 0] - views[..., 1]).mean(axis=1)
    assert redness.max(axis=1).min() > 10
    assert (redness[:, 0] < redness[:, -1]).any() == mirror


def test_the_loss_on_the_parts_asks_for_sigmoids(scenes):
    table = rk.data.load_table(scenes)
    assert with_defaults(Settings(factored_loss="parts"), table).exclusive == "off"
    with pytest.raises(rk.InputError, match="factored_loss is a setting of the sigmoids"):
        with_defaults(Settings(factored_loss="parts", exclusive="on"), table)

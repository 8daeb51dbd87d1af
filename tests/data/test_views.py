import colorsys

import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.choices import AUGMENTATIONS
from relvit_keras.data import make_views, prepare_image

NOISE = np.random.default_rng(0).integers(40, 160, (112, 112, 3), dtype="uint8")


def views_with_only(step, image, size):
    skip = set(AUGMENTATIONS) - {step}
    return np.concatenate([make_views(image, size, seed, skip=skip) for seed in range(150)])


def test_is_seeded_and_draws_each_view_apart():
    views = make_views(NOISE[:, :40], 32, seed=(1, 2, 3))
    assert (views.shape, views.dtype) == ((2, 32, 32, 3), np.float32)
    assert np.any(views[0] != views[1])
    assert np.all(views == make_views(NOISE[:, :40], 32, seed=(1, 2, 3)))
    assert np.any(views != make_views(NOISE[:, :40], 32, seed=(1, 2, 4)))


@pytest.mark.parametrize(
    ("step", "chance"),
    [(None, 0), ("crop", 1), ("jitter", 0.8), ("grey", 0.2), ("blur", 0.5), ("flip", 0.5)],
)
def test_each_step_comes_as_often_as_the_paper_says(step, chance):
    changed = np.any(views_with_only(step, NOISE, 112) != NOISE, axis=(1, 2, 3))
    assert changed.mean() == pytest.approx(chance, abs=0.08 if 0 < chance < 1 else 0)


def test_crops_cover_a_fifth_to_all_of_the_area():
    rows, columns = np.mgrid[:200, :200]
    views = views_with_only("crop", np.dstack([rows, columns, rows]), 100)
    height, width = (np.ptp(views[..., axis], axis=(1, 2)) / 198 for axis in (0, 1))
    assert 0.19 < (height * width).min() < 0.23
    assert 0.9 < (height * width).max() < 1.02
    assert np.abs(np.log(height / width)).max() == pytest.approx(np.log(4 / 3), abs=0.03)


def test_hue_turns_by_at_most_a_tenth():
    views = views_with_only("hue", np.full((4, 4, 3), (0, 200, 200), "uint8"), 4)
    turns = [colorsys.rgb_to_hsv(*view[0, 0])[0] - 0.5 for view in views]
    assert (min(turns), max(turns)) == pytest.approx((-0.1, 0.1), abs=0.01)


def test_refuses_an_unknown_step():
    with pytest.raises(
        rk.InputError, match="one of crop, jitter, hue, grey, blur, flip; got 'gray'"
    ):
        make_views(NOISE, 8, 0, skip=["gray"])


def test_views_and_pixels_inside_dataset_map(scenes):
    import tensorflow as tf

    paths = [str(path) for path in sorted(scenes.parent.glob("images/test_*"))[:3]]

    def load(index, image):
        return prepare_image(image, 8), make_views(image, 16, (5, index), skip=["grey"])

    files = tf.data.Dataset.from_tensor_slices(paths)
    for images in (files, files.map(lambda path: tf.io.decode_png(tf.io.read_file(path)))):
        dataset = images.enumerate().map(load)
        assert [spec.shape for spec in dataset.element_spec] == [(8, 8, 3), (2, 16, 16, 3)]
        for index, (pixels, views) in enumerate(dataset):
            np.testing.assert_array_equal(pixels, prepare_image(paths[index], 8))
            np.testing.assert_array_equal(
                views, make_views(paths[index], 16, (5, index), skip=["grey"])
            )
    first, second = files.take(1).repeat(2).map(lambda path: make_views(path, 16, None))
    assert np.any(first != second)

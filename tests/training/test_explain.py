"""`Run.explain`, on a model that is known to look at one place."""

import keras
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import relvit_keras as rk


@pytest.fixture(scope="module")
def by_colour(things, tmp_path_factory):
    """The logits of ball, box and cone are the most that a pixel is red, blue and green."""
    images = keras.Input((32, 32, 3))
    tints = keras.layers.Dense(3)
    model = keras.Model(images, keras.layers.GlobalMaxPooling2D()(tints(images)))
    tints.kernel.assign((np.eye(3)[:, [0, 2, 1]] - 1 / 3) / 10)
    settings = rk.training.Settings(epochs=1, learning_rate=1e-12)
    return rk.train(things, tmp_path_factory.mktemp("runs"), settings, model=model)


@pytest.mark.every_backend
def test_it_peaks_on_the_thing_that_the_label_names(by_colour):
    image = np.full((64, 96, 3), 120, np.uint8)
    image[10:14, 69:75], image[50:54, 21:27] = (230, 60, 60), (60, 60, 200)
    for label, place in {"ball": (6, 24), "box": (26, 8), None: (6, 24)}.items():
        heat = by_colour.explain(image, label)
        assert (heat.shape, heat.max()) == ((32, 32), 1) and 0 <= heat.min() < 1e-3
        assert np.unravel_index(heat.argmax(), heat.shape) == pytest.approx(place, abs=3)
        assert heat[16, 16] < 0.2
    assert not by_colour.explain(np.full((8, 8, 3), 120, np.uint8)).any()


def test_an_answers_map_is_the_drop_in_its_log_odds(question_run):
    run = rk.load_run(question_run)
    row = run.rows.records[0]
    pixels = rk.data.prepare_image(row.image, 16)
    edges, images = np.linspace(0, 16, 9).astype(int), [pixels]
    for top, left in np.ndindex(7, 7):
        images.append(pixels.copy())
        images[-1][edges[top] : edges[top + 2], edges[left] : edges[left + 2]] = np.median(
            pixels, (0, 1)
        )
    inputs = run.encoder.encode([row.question] * 50) | {"image": np.stack(images)}
    scores = keras.ops.convert_to_numpy(keras.ops.softmax(run.model.predict_on_batch(inputs)))
    whole, *hidden = np.log(scores[:, 0] / (1 - scores[:, 0]))
    heat = run.explain(row.image, run.labels[0], row.question)
    drops = (whole - np.reshape(hidden, (7, 7))).clip(0)
    expected = gaussian_filter(drops, 1, mode="constant")
    at_centres = heat[1:-1, 1:-1].reshape(7, 2, 7, 2).mean(axis=(1, 3))
    assert np.corrcoef(expected.ravel(), at_centres.ravel())[0, 1] > 0.99


def test_what_it_cannot_explain_is_refused(by_colour, question_run, things):
    image = things.with_name("images") / "test_0000.png"
    with pytest.raises(rk.InputError, match="needs a question"):
        rk.load_run(question_run).explain(image)
    with pytest.raises(rk.InputError, match="one image"):
        by_colour.explain(image.parent)
    with pytest.raises(rk.InputError, match="labels of your choice"):
        by_colour.explain(image, "sofa")

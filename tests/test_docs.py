"""The examples that users will copy."""

import doctest
import re

import keras
import pytest

import relvit_keras as rk
from tests.helpers import ROOT


@pytest.mark.parametrize(
    "documented",
    [
        rk.backbones.from_preset,
        rk.language.QuestionEncoder,
        rk.language.layout_from_heads,
        rk.language.split_words,
        *(getattr(rk.layers, name) for name in rk.layers.__all__),
        rk.models.InteractionClassifier,
        rk.models.LRCapsule,
        rk.models.MCAN,
        pytest.param(rk.models.RelViT, marks=pytest.mark.slow),
    ],
)
def test_docstring_example(documented):
    names = {"rk": rk, "keras": keras, "ops": keras.ops, documented.__name__: documented}
    assert_prints_as_shown(documented.__doc__, names)


def assert_prints_as_shown(text, names):
    test = doctest.DocTestParser().get_doctest(text, names, "", None, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted and not result.failed


def example(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[0]


def test_readme_example(scenes, tmp_path, monkeypatch):
    code = example("README.md")
    assert len(code.splitlines()) < 20
    smaller = {"photos.csv": str(scenes), "hf://facebook/dinov2-small": "tiny", "224": "32"}
    for large, small in smaller.items():
        code = code.replace(large, small)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert len(rk.load_model("photos.keras").labels) == 12


def test_own_model_example(scenes):
    names = {"paths": sorted(scenes.parent.glob("images/test_*")), "classes": [0, 1, 2] * 4}
    exec(example("docs/own-model.md"), names)
    assert names["model"].auxiliary.dictionary.writes.numpy().tolist() == [8, 8, 8]


def test_layout_example():
    assert_prints_as_shown(example("docs/routing.md", "pycon"), {"rk": rk})


@pytest.mark.every_backend
def test_own_capsule_network_example(question_scenes):
    keras.utils.set_random_seed(0)
    names = {"table": rk.data.load_table(question_scenes)}
    exec(example("docs/routing.md"), names)
    losses = names["model"].history.history["loss"]
    assert losses[-1] < 0.9 * losses[0]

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


def examples(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_readme_example(scenes, tmp_path, monkeypatch):
    (code,) = examples("README.md")
    assert len(code.splitlines()) < 20
    smaller = {"photos.csv": str(scenes), "hf://facebook/dinov2-small": "tiny_cnn", "224": "32"}
    for large, small in (smaller | {"new.jpg": f"{scenes.parent}/images/test_0000.png"}).items():
        code = code.replace(large, small)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    settings = rk.load_run("runs/mine").settings
    assert (settings.backbone, settings.trainable_blocks, settings.aux) == ("tiny_cnn", 2, "none")
    assert (tmp_path / "savedmodels/mine/1/saved_model.pb").exists()


def test_own_model_examples(scenes, tmp_path, monkeypatch):
    paths = sorted(map(str, scenes.parent.glob("images/test_*")))
    names = {"paths": paths, "classes": [0, 1, 2] * 4}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    for code in examples("docs/own-model.md"):
        exec(code.replace("photos.csv", str(scenes)), names)
    assert names["run"].settings.learning_rate == 0.01
    assert rk.load_run("runs/by-hand").settings.queue_size == 5
    assert names["model"].auxiliary.dictionary.writes.numpy().tolist() == [12, 12, 12]


def test_similarity_search_example(photo_run, scenes, capsys):
    (code,) = (code for code in examples("docs/runs.md") if "cosines" in code)
    query = scenes.parent / "images" / "test_0003.png"
    places = {"runs/photos": photo_run, "photos": scenes.parent, "new.jpg": query, "*.jpg": "*.png"}
    for name, place in places.items():
        code = code.replace(f'"{name}"', f'"{place}"')
    exec(code, {"rk": rk})
    assert capsys.readouterr().out.startswith(f"1.00  {query}\n")


def test_layout_example():
    assert_prints_as_shown(examples("docs/routing.md", "pycon")[0], {"rk": rk})


@pytest.mark.every_backend
def test_own_capsule_network_example(question_scenes):
    keras.utils.set_random_seed(0)
    names = {"table": rk.data.load_table(question_scenes)}
    exec(examples("docs/routing.md")[0], names)
    losses = names["model"].history.history["loss"]
    assert losses[-1] < 0.9 * losses[0]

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
        rk.models.RelViT,
    ],
)
def test_docstring_example(documented):
    names = {"rk": rk, "keras": keras, "ops": keras.ops, documented.__name__: documented}
    example = doctest.DocTestParser().get_doctest(documented.__doc__, names, "", None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_readme_example(scenes, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) < 20
    smaller = {"photos.csv": str(scenes), "hf://facebook/dinov2-small": "tiny", "224": "32"}
    for large, small in smaller.items():
        code = code.replace(large, small)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert len(rk.load_model("photos.keras").labels) == 12


def test_own_model_example(scenes):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-model.md").read_text(), re.DOTALL)
    names = {"paths": sorted(scenes.parent.glob("images/test_*")), "classes": [0, 1, 2] * 4}
    exec(code[0], names)
    assert names["model"].auxiliary.dictionary.writes.numpy().tolist() == [8, 8, 8]

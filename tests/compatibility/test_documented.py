"""The signatures and flags that an earlier release's manual showed still bind.

`documented.txt` lists them. Add to it at each release. A line may go only with an upgrade step in
`CHANGELOG.md`.
"""

import inspect
import runpy
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import relvit_keras as rk
from relvit_keras.cli.arguments import parse_arguments
from tests.helpers import ROOT

LINES = Path(__file__).with_name("documented.txt").read_text().replace("\n    ", " ").splitlines()


def each(start):
    lines = [line.removeprefix(start).split() for line in LINES if line.startswith(start)]
    assert lines
    return pytest.mark.parametrize("words", lines, ids=lambda words: words[0])


@each("rk.")
def test_a_name_takes_its_parameters(words):
    name, *parameters = words
    function = attrgetter(name)(rk)
    if not parameters:
        return
    signature = inspect.signature(function)
    names = [word.rstrip("?") for word in parameters if word != "*"]
    signature.bind(**dict.fromkeys(names))
    signature.bind(**dict.fromkeys(word for word in parameters if word.isidentifier()))
    positional = names[: [*parameters, "*"].index("*")]
    assert list(signature.bind_partial(*positional).arguments) == positional


@each("relvit ")
def test_a_command_takes_its_flags(words):
    parse_arguments(words)


@each("recipes/")
def test_a_recipe_has_its_flags(words, capsys, monkeypatch):
    script, *flags = words
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "recipes" / script), run_name="__main__")
    assert not set(flags) - set(capsys.readouterr().out.replace(",", " ").split())

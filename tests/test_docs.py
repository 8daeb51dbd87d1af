"""The manual: the examples that users will copy, its links, and the API reference."""

import doctest
import re
import shlex

import keras
import pytest

import relvit_keras as rk
from relvit_keras.cli.arguments import parse_arguments
from tests.helpers import ROOT
from tools import api_reference

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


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


@pytest.mark.parametrize("example", [0, pytest.param(1, marks=pytest.mark.quick_on("torch"))])
def test_readme_example(example, scenes, plain_table, tmp_path, monkeypatch):
    code = examples("README.md")[example]
    assert len(code.splitlines()) < 12
    smaller = {"hf://facebook/dinov2-small": "tiny_cnn", "224": "32", "64": "16"}
    smaller["epochs=5"] = "epochs=1"
    tables = {"photos.csv": str(scenes), "questions.csv": str(plain_table)}
    for large, small in (smaller | tables).items():
        code = code.replace(large, small)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert len(names["model"].history.history["loss"]) == 1
    assert example or (tmp_path / "savedmodels/photos/1/saved_model.pb").exists()


def test_own_model_examples(scenes, tmp_path, monkeypatch):
    paths = sorted(map(str, scenes.parent.glob("images/test_*")))
    names = {"paths": paths, "classes": [0, 1, 2] * 4}
    monkeypatch.chdir(tmp_path)
    for code in examples("docs/own-model.md"):
        exec(code.replace("photos.csv", str(scenes)), names)
    assert rk.load_run("runs/net").settings.model == "own-classifier"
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
@pytest.mark.slow_on("jax")
def test_own_capsule_network_example(question_scenes):
    keras.utils.set_random_seed(0)
    names = {"table": rk.data.load_table(question_scenes)}
    exec(examples("docs/routing.md")[0], names)
    losses = names["model"].history.history["loss"]
    assert losses[-1] < 0.9 * losses[0]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    """Each link within the repository, as its file and its anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, _, anchor in parts]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_resolve(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    indexes = ROOT / "README.md", ROOT / "docs/api/README.md"
    linked = {path for index in indexes for path, _ in links_of(index)}
    assert not [page for page in PAGES[1:] if page.resolve() not in linked]


def relvit_commands(text):
    lines = re.findall(r"^ *relvit (?!COMMAND)(.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_the_manuals_commands_parse():
    blocks = [code for page in PAGES for code in examples(page, "sh")]
    commands = relvit_commands("".join(blocks))
    assert len(commands) > 30
    for command in commands:
        parse_arguments(command)


def test_each_commands_help_has_examples_that_parse(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit):
            parse_arguments([*command, "--help"])
        return capsys.readouterr().out

    names = re.findall(r"^    (\w+)\s", help_of(), re.MULTILINE)
    assert names == re.findall(r"^## ([a-z]+)$", prose_of(ROOT / "docs/commands.md"), re.MULTILINE)
    for name in names:
        commands = relvit_commands(help_of(name).split("examples:")[1])
        assert {parse_arguments(command).command for command in commands} == {name}


def test_the_api_reference_is_current():
    stored = {path.name: path.read_text() for path in api_reference.FOLDER.glob("*.md")}
    assert stored == api_reference.pages(), "run python -m tools.api_reference"

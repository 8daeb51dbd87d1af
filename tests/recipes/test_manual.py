"""The command for every cell of `docs/reproducing.md`'s grids, on its resolved settings."""

import re
import shlex
import socket
from functools import cache

import keras
import pytest

import relvit_keras as rk
from tests.helpers import ROOT

PAGE = (ROOT / "docs" / "reproducing.md").read_text()
GRIDS = re.findall(r"^python recipes/(.*)\n```\n\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
PAPERS_BACKBONES = {
    "hico.py": "pvt_v2_b2",
    "gqa.py": "pvt_v2_b2",
    "clevr_cogent.py": "hf://timm/resnet101.tv_in1k",
    "vqa.py": "none",
    "vqa_cp.py": "none",
}
BACKBONES = {*PAPERS_BACKBONES.values(), *re.findall(r"--backbone ([^\s`]+)", PAGE)} - {"none"}
from_preset = rk.backbones.from_preset


def commands_of(command, grid):
    """As the page says: the command above the grid, with a row's flags and a column's."""
    header, _, *rows = (line.strip("|").split("|") for line in grid.splitlines())
    return [
        " ".join([command, *re.findall("`(.*?)`", row[0] + column)])
        for row in rows
        for column, _ in zip(header[1:], row[1:], strict=True)
    ]


COMMANDS = [command for grid in GRIDS for command in commands_of(*grid)]


class Stopped(Exception):
    pass


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("--random-weights must download nothing")

    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture
def resolve(recipe, monkeypatch):
    """A command's `Recipe` and settings, before it builds anything."""
    experiment = rk.recipes.Recipe.experiment

    def stop(self, *arguments, **fixed):
        raise Stopped(self, experiment(self, *arguments, **fixed).settings)

    def run(command):
        monkeypatch.setattr(rk.recipes.Recipe, "experiment", stop)
        with pytest.raises(Stopped) as stopped:
            recipe(*shlex.split(command), "--random-weights")
        return stopped.value.args

    return run


@pytest.fixture
def build(recipe, monkeypatch):
    """A command's model and settings, at its call of `fit`."""

    def stop(model, *_, callbacks, **__):
        raise Stopped(model, callbacks[-1]._spec.settings)

    def run(command):
        monkeypatch.setattr(keras.Model, "fit", stop)
        with pytest.raises(Stopped) as stopped:
            recipe(*shlex.split(command), "--random-weights")
        return stopped.value.args

    return run


@cache
def small(trainable_blocks):
    return from_preset("tiny_cnn", 32, trainable_blocks)


@pytest.fixture
def small_backbones(monkeypatch):
    """Real ones take seconds each. `test_backbone_builds` builds each once."""

    def stand_in(name, image_size, trainable_blocks=None, *, load_weights, **_):
        assert name in BACKBONES and not load_weights
        backbone = small(trainable_blocks)
        backbone._source, backbone.image_size = name, image_size  # Or the run would refuse it.
        return backbone

    monkeypatch.setattr(rk.backbones, "from_preset", stand_in)


def flag(command, name, default):
    found = re.search(rf"--{name} (\S+)", command)
    return type(default)(found[1]) if found else default


def assert_relvit_follows(command, arguments):
    assert arguments["mode"] == flag(command, "aux", "relvit")
    assert arguments["schedule"] == "paper"
    assert arguments["alpha"] == flag(command, "aux-weight", 0.1)
    assert arguments["queue_size"] == flag(command, "queue-size", 10)
    usual = "uniform" if command.startswith("gqa") else "most_recent"
    assert arguments["sampling"] == flag(command, "sampling", usual)
    assert arguments["global_loss"] == (flag(command, "losses", "") != "local")
    assert arguments["local_loss"] == (flag(command, "losses", "") != "global")


def assert_routing_follows(command, arguments):
    assert arguments["routing"] == flag(command, "routing", "parser")
    assert arguments["strength"] == flag(command, "strength", 1.0)


def test_page_has_a_command_for_each_cell():
    assert len(set(COMMANDS)) == len(COMMANDS) == 106
    (example,) = re.findall(r"^python recipes/(.*)\n```\n\n(?!\|)", PAGE, re.MULTILINE)
    assert example == commands_of(*GRIDS[0])[-1]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_resolves_to_its_settings(command, resolve):
    recipe, settings = resolve(command)
    script = command.split()[0]
    assert settings.backbone == flag(command, "backbone", PAPERS_BACKBONES[script])
    if script in ("hico.py", "gqa.py"):
        assert settings.recipe["split"] == flag(command, "split", "original")
        assert_relvit_follows(command, recipe.relvit_arguments())
    else:
        usual = "lr-capsule" if script == "clevr_cogent.py" else "lr-mcan"
        assert settings.model == flag(command, "model", usual)
        assert settings.rubi == (script == "vqa_cp.py")
        assert_routing_follows(command, vars(settings))
    if script == "hico.py":
        assert settings.recipe["concepts"] == flag(command, "concepts", "class")


@pytest.mark.parametrize(
    "script", [pytest.param(x, marks=[pytest.mark.slow] * ("clevr" in x)) for x in PAPERS_BACKBONES]
)
def test_a_recipes_longest_command_builds_its_model_at_full_size(script, build):
    own = [command for command in COMMANDS if command.startswith(script)]
    command = max((one for one in own if not re.search("--backbone|--model", one)), key=len)
    model, _ = build(command)
    if script in ("hico.py", "gqa.py"):
        assert_relvit_follows(command, model.get_config())
    else:
        assert isinstance(model, rk.models.RUBi) == (script == "vqa_cp.py")
        assert_routing_follows(command, getattr(model, "task_model", model).get_config())


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(BACKBONES))
def test_backbone_builds(name):
    millions = {"b2": 25, "b3": 45, "resnet101": 43, "vit-small": 22, "swin_small": 49, "base": 87}
    [expected] = [count for part, count in millions.items() if part in name]
    assert round(from_preset(name, load_weights=False).count_params() / 1e6) == expected


def rates(model, epochs, steps=1):
    schedule = model.optimizer._learning_rate
    return [float(schedule(epoch * steps)) for epoch in epochs]


def test_hico_has_the_papers_optimizer(build, small_backbones):
    model, settings = build("hico.py hico --batch-size 8")  # Three steps an epoch.
    assert (settings.epochs, model.optimizer.weight_decay) == (30, 0)
    expected = [1.5e-4, 1.5e-4, 1.5e-5, 1.5e-5, 1.5e-6]
    assert rates(model, [0, 44, 45, 74, 75]) == pytest.approx(expected)


def test_only_the_authors_train_verbs_and_objects_apart(build, small_backbones):
    commands = "hico.py hico --head factored", "hico.py hico --settings authors"
    assert [build(one)[0].task_model.factored_loss for one in commands] == ["product", "parts"]


def test_authors_settings_yield_to_a_flag(build, small_backbones):
    model, settings = build("gqa.py gqa --settings authors --epsilon 0.5 --batch-size 16")
    config, optimizer = model.get_config(), model.optimizer
    assert (config["alpha"], config["global_temperature"], config["symmetric"]) == (0.5, 0.04, True)
    assert (optimizer.epsilon, optimizer.global_clipnorm, settings.epochs) == (0.5, 0.5, 12)
    assert rates(model, [7, 8, 10]) == pytest.approx([1e-4, 1e-5, 1e-6])


def test_vqa_has_mcans_schedule_and_pytorchs_weight_decay(build):
    model, settings = build("vqa.py vqa --model mcan")
    assert type(model) is rk.models.MCAN
    assert (settings.epochs, settings.batch_size) == (13, 256)
    expected = [2.5e-5, 5e-5, 7.5e-5, 1e-4, 1e-4, 2e-5, 2e-5, 4e-6]
    assert rates(model, [0, 1, 2, 3, 9, 10, 11, 12]) == pytest.approx(expected)
    squares = sum(float((weight.numpy() ** 2).sum()) for weight in model.trainable_weights)
    assert float(sum(model.losses)) == pytest.approx(1e-5 / 2 * squares, rel=1e-3)

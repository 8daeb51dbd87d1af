"""What a program may rely on: public names, their parameters, and the flags of each command.

python -m tests.compatibility.interface    # Adds what is new to interface.txt, and drops nothing.
"""

import inspect
import re
import runpy
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import relvit_keras as rk
from relvit_keras.cli.arguments import parse_arguments

LIST = Path(__file__).with_name("interface.txt")
RECIPES = Path(__file__).parents[2] / "recipes"
STORED_RUN = Path(__file__).with_name("stored") / "0.1.0" / "run"
MCAN_SIZES = {"embedding_dim": 5, "width": 32, "num_blocks": 4, "heads": 2, "dropout": 0.5}
MCAN_SIZES |= {"feed_forward_units": 6, "pooled_units": 7}
# Keras calls these, and sets their parameters.
PROTOCOL = ("build", "compute_", "from_config", "get_", "load_own_", "on_", "save_own_")


def promised():
    return set(LIST.read_text().splitlines())


def offered():
    lines = {*_names("rk", rk), *_attributes(), *_sizes()}
    for command in _parser_of(lambda: parse_arguments([]))._actions[-1].choices.items():
        lines.update(_flags(f"relvit {command[0]}", command[1]))
    for recipe in RECIPES.glob("[a-z]*.py"):
        parser = _parser_of(lambda: runpy.run_path(str(recipe), run_name="__main__"))  # noqa: B023
        lines.update(_flags(f"recipes/{recipe.name}", parser))
    return {line for line in lines if not re.search(r"[.( ]_", line)}


def _attributes():
    """Those that only an instance has, each listed if the instance does have it."""
    words = ["is"], ["no", "yes"]
    backbone = rk.backbones.from_preset("tiny_cnn", 8)
    kinds = rk.models.MCAN, rk.models.RoutedMCAN, rk.models.LRCapsule
    answerers = [kind.from_preset("small", None, *words) for kind in kinds]
    classifier = rk.models.InteractionClassifier(backbone, ["cat"])
    table = rk.data.load_table(STORED_RUN / "scenes/table.csv")
    recorder = rk.training.RunRecorder(STORED_RUN / "absent", table, rk.training.Settings())
    documented = [
        *(("models", model, "backbone encoder labels") for model in answerers),
        ("models", classifier, "backbone head labels pooling"),
        ("models", rk.models.RelViT(classifier, 1), "task_model"),
        ("models", rk.models.RUBi(answerers[0]), "task_model"),
        ("training", rk.load_run(STORED_RUN), "labels settings"),
        ("training", recorder, "epochs epochs.start"),
        ("training", rk.training.Experiment(STORED_RUN / "absent", table), "is_first settings"),
    ]
    for package, instance, names in documented:
        for name in names.split():
            with suppress(AttributeError):
                attrgetter(name)(instance)
                yield f"rk.{package}.{type(instance).__name__}.{name}"


def _sizes():
    """The MCANs take these through `**kwargs`, so no signature shows them."""
    for kind in (rk.models.MCAN, rk.models.RoutedMCAN):
        defaults = kind(None, ["is"], ["yes"]).get_config()
        changed = kind(None, ["is"], ["yes"], **MCAN_SIZES).get_config()
        for name, value in MCAN_SIZES.items():
            if changed.get(name) == value:
                yield f"rk.models.{kind.__name__}({name}={defaults[name]})"


def _names(path, value):
    yield path
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from _names(f"{path}.{name}", getattr(value, name))
    elif callable(value):
        with suppress(ValueError):  # An exception's class has no signature.
            yield from _parameters(path, value)
    if inspect.isclass(value):
        yield from (
            (f"{path}.{field.name}" for field in fields(value)) if is_dataclass(value) else ()
        )
        own = [kind for kind in value.__mro__ if kind.__module__.startswith(rk.__name__)]
        for name in {
            name for kind in own if "backend" not in kind.__module__ for name in vars(kind)
        }:
            member = getattr(value, name, None)
            is_part = callable(member) or isinstance(member, property | cached_property)
            if is_part and not name.startswith(("_", *PROTOCOL)):
                yield from _names(f"{path}.{name}", member)


def _parameters(path, function):
    """A line for each, so that a new one with a default changes no old line."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = []
    for place, parameter in enumerate(parameters):
        text = str(parameter.replace(annotation=parameter.empty))
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        yield f"{path}({f'{place}: ' * is_positional}{text})"
        needed += [text] * text.isidentifier()
    yield f"{path} needs ({', '.join(needed)})"


def _flags(command, parser):
    for action in parser._actions:
        for name in action.option_strings or [action.dest.upper()]:
            yield f"{command} {name}"
            yield from (f"{command} {name} {choice}" for choice in action.choices or ())
    yield f"{command} needs ({', '.join(a.dest for a in parser._actions if a.required)})"


def _parser_of(start):
    def stop(parser, *_):
        raise SystemExit(parser)

    with patch.object(ArgumentParser, "parse_args", stop):
        try:
            start()
        except SystemExit as stopped:
            return stopped.code


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(promised() | offered())))

"""The entry point."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path

from relvit_keras._lazy import naming_missing_packages
from relvit_keras.choices import HOST_COUNT
from relvit_keras.cli.startup import (
    choose_backend,
    knowing_classes_of,
    quick_imports,
    showing_messages,
)
from relvit_keras.errors import InputError

_TAKE_MANY_IMAGES = ("predict", "embed")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 for input that can't be used, or 2 for a wrong flag."""
    try:
        with showing_messages(), quick_imports(), naming_missing_packages():
            from relvit_keras.cli.arguments import parse_arguments

            return _run(parse_arguments(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # A reader such as `head` has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except (InputError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"error: {str(error) or 'too little memory is free'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _run(arguments: Namespace) -> int:
    name, output = arguments.command, sys.stdout
    # Standard output holds the result alone, whatever a library or a user's module prints.
    with redirect_stdout(sys.stderr), ExitStack() as scope:
        if _needs_backend(arguments):
            choose_backend("tensorflow" if name == "export" else arguments.backend)
            if modules := getattr(arguments, "modules", None):
                scope.enter_context(knowing_classes_of(modules))
        home = "predict" if name in _TAKE_MANY_IMAGES else "commands"
        with _without_gloos_greeting() if _spans_hosts() else nullcontext():
            outcome = getattr(import_module(f"{__package__}.{home}"), name)(arguments)
        text = json.dumps(outcome.result, indent=1) if arguments.json else outcome.text
        for piece in [text] if isinstance(text, str) else text:
            print(piece, file=output, flush=True)
    return int(outcome.failed)


def _needs_backend(arguments: Namespace) -> bool:
    if arguments.command in _TAKE_MANY_IMAGES:
        from relvit_keras.runs.onnx_export import find_export

        return not find_export(Path(arguments.run))
    return arguments.command not in ("check", "score", "split")


def _spans_hosts() -> bool:
    return HOST_COUNT in os.environ


@contextmanager
def _without_gloos_greeting() -> Iterator[None]:
    """The library that joins JAX's hosts prints past `sys.stdout`, which would spoil the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)

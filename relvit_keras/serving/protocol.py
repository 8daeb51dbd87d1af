"""What an export and its readers agree on. `docs/serving.md` gives the formats."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from relvit_keras.errors import InputError, require_choice

FORMAT_VERSION = 1
PREDICT, ASK, PARSE, EMBED, CARD = "serving_default", "ask", "parse", "embed", "card"
SAVEDMODEL, ONNX = "savedmodel", "onnx"
MAX_PIXELS = 64_000_000
# By name. Text is `str` and an image is `bytes`, each in an array of objects.
Tensors: TypeAlias = dict[str, NDArray[Any]]


class ServingError(OSError):
    """The server could not be reached in time, or it refused. The message holds its own words."""


@dataclass(frozen=True)
class Format:
    """`file` is what a version's folder holds, and `packages` what pip calls each needed module."""

    title: str
    file: str
    card: str
    packages: dict[str, str]


QUANTIZATIONS = ("int8",)
FORMATS = {
    SAVEDMODEL: Format(
        "SavedModel",
        "saved_model.pb",
        "assets.extra/card.json",
        {"tensorflow_serving": "tensorflow-serving-api"},
    ),
    ONNX: Format(
        "ONNX", "model.onnx", "card.json", {"tf2onnx": "tf2onnx", "onnxruntime": "onnxruntime"}
    ),
    "litert": Format("LiteRT", "model.tflite", "card.json", {"ai_edge_litert": "ai-edge-litert"}),
}


def writer_of(format: str) -> Callable[..., Tensors]:
    """`write_version(model, spec, path)`. It needs the TensorFlow backend."""
    module = "savedmodel" if format == SAVEDMODEL else "portable"
    return import_module(f"{__package__}.{module}").write_version


def require_installed(format: str) -> None:
    require_choice("format", format, list(FORMATS))
    packages = {"tensorflow": "tensorflow"} | FORMATS[format].packages
    if missing := [package for module, package in packages.items() if not find_spec(module)]:
        extra = "" if format == SAVEDMODEL else f", or this package's extra [{format}]"
        raise ImportError(
            f"the {FORMATS[format].title} export needs more: pip install {' '.join(missing)}{extra}"
        )


def versions_in(folder: Path) -> list[Path]:
    """A model's numbered folders, the latest last."""
    paths = folder.iterdir() if folder.is_dir() else ()
    numbered = (path for path in paths if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name))


def require_format_version(card: Mapping[str, Any], name: object) -> None:
    if card["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{name}: its format version is {card['format_version']}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade relvit-keras"
        )


def warn_of_other_trees(
    source: Mapping[str, Any], parser: str, heads: Sequence[Sequence[int] | None] | None
) -> None:
    """If some question needs `parser`, and the card's `source` says that it trained on another."""
    if heads is not None and None not in heads:
        return
    if parser.startswith("./") and not Path(parser).is_dir():
        raise InputError(
            f"the model's parser is a folder named {parser[2:]!r}. Give its path with --parser, or "
            "to the client as parser="
        )
    if source:
        from relvit_keras.language.parser import parser_version

        trained = source.get("parser") or "its table's own 'heads'"
        if (now := parser_version(parser)) != trained:
            warnings.warn(f"the run was parsed by {trained}, and this is {now}", stacklevel=4)

"""An ONNX export, in a run's place for `relvit predict`. This loads no backend."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from relvit_keras.data.images import ImageLike
from relvit_keras.data.queries import Queries
from relvit_keras.data.tables.records import Record, Table
from relvit_keras.errors import InputError, counted, some_of
from relvit_keras.files import read_json, read_npy
from relvit_keras.language.encoder import QuestionEncoder, WordPieces
from relvit_keras.metrics.thresholds import Thresholds
from relvit_keras.runs.folder import require_outside
from relvit_keras.runs.prediction import Replies, distinct_names
from relvit_keras.serving.protocol import (
    FORMATS,
    ONNX,
    Tensors,
    require_format_version,
    versions_in,
    warn_of_other_trees,
)
from relvit_keras.settings import Settings
from relvit_keras.tasks.sources import Pixels, Regions, Source, image_batches
from relvit_keras.tasks.tables import task_of_kind

_FATAL_ONLY = 4  # Else ONNX Runtime logs each error as well as raising it.


def find_export(path: Path) -> Path | None:
    """The model's file, if `path` is an export of any format: that file, its version or its model.

    The file itself may be missing. A model's folder stands for its latest version.
    """
    if (path / "run.json").exists():
        return None
    if path.suffix in {Path(row.file).suffix for row in FORMATS.values()} and not path.is_dir():
        return path
    for folder in (path, *versions_in(path)[-1:]):
        for row in FORMATS.values():
            if (folder / row.file).exists():
                return folder / row.file
        if (folder / FORMATS[ONNX].card).exists():
            return folder / FORMATS[ONNX].file
    return None


class OnnxExport:
    """It has what `prediction.predict` and the command need of a `Run`."""

    def __init__(self, file: Path, parser: str | None = None) -> None:
        if file.suffix != ".onnx":
            raise InputError(
                f"{file}: predict runs only an ONNX export. Give the run, or export it with "
                "--format onnx"
            )
        if not file.is_file():
            raise InputError(f"{file}: no such file")
        self.file, self._card_file = file, file.with_name(FORMATS[ONNX].card)
        self._card = card = _read_card(self._card_file)
        self.labels, self.activation = card.classes, card.activation
        self.encoder = card.question and replace(card.question, pieces=card.pieces)
        if self.encoder and self.encoder.num_layers:
            version = Path(os.path.abspath(file.parent))
            require_outside(self.encoder.parser, version)
            if version.name.isdecimal():  # Its model's whole folder may have come with it.
                require_outside(self.encoder.parser, version.parent)
        if self.encoder and parser:
            self.encoder = replace(self.encoder, parser=parser)
        # Like a user's own model, it is known only by its inputs and outputs.
        self.task = task_of_kind("own-answerer" if self.encoder else "own-classifier")
        self.source: Source
        if card.image:
            self.source = Pixels(Settings(image_size=card.image.size, framing=card.image.framing))
        else:
            self.source = _RegionFiles(card.inputs["features"].shape[1:])
        self._session = _open_session(file)
        self._require_inputs()

    def outputs(self, queries: Queries, title: str) -> Replies:
        text = self._encode(queries)
        for part in image_batches(len(queries.images), title):
            batch: Tensors = {name: array[part] for name, array in text.items()}
            batch |= self.source.inputs(None, queries.images[part])
            yield from zip(count(part.start), *self._reply(batch))

    def thresholds(self) -> Thresholds | None:
        card = self._card
        return Thresholds(card.thresholds, card.top_is_present) if card.thresholds else None

    def require_readable(self, image: ImageLike) -> None:
        self.source.require_readable(None, image)

    def with_labels(self, labels: Sequence[str] | None) -> "OnnxExport":
        if labels is not None and set(distinct_names(labels)) != set(self.labels):
            raise InputError(
                f"{self.file} scores only the labels that it was exported with, "
                f"{some_of(self.labels)}. For others, give --labels to `relvit export`, or predict "
                "with the run"
            )
        return self

    def refusal(self, detail: str = "") -> InputError:
        return InputError(f"{self.file} holds a model that {self.task.takes}{detail}")

    def _encode(self, queries: Queries) -> Tensors:
        if not (self.encoder and queries.questions):
            return {}
        self.task.check_queries(self.encoder, queries)
        if self.encoder.num_layers:
            warn_of_other_trees(self._card.source, self.encoder.parser, queries.heads)
        return self.encoder.encode(queries.questions, queries.heads)

    def _reply(self, batch: Tensors) -> tuple[NDArray[np.float64], list[bool]]:
        """The logits, and whether each image is unfamiliar, which an older export doesn't say."""
        can_tell = any(output.name == "unfamiliar" for output in self._session.get_outputs())
        try:
            logits, *verdicts = self._session.run(["logits", *["unfamiliar"] * can_tell], batch)
        except Exception as error:  # ONNX Runtime's classes have no common base.
            raise InputError(f"{self.file}: ONNX Runtime can't run it ({error})") from error
        if logits.shape[1:] != (len(self.labels),):
            raise InputError(
                f"{self._card_file} lists {counted(len(self.labels), 'label')}, but "
                f"{self.file.name} scores {logits.shape[-1]:,}"
            )
        are_unfamiliar = verdicts[0].tolist() if verdicts else [False] * len(logits)
        return np.asarray(logits, float), are_unfamiliar

    def _require_inputs(self) -> None:
        """The card must describe this very model, and a command must be able to feed it."""
        card = self._card
        made: dict[str, tuple[int | None, ...]]
        if card.image:
            made = {"image": (card.image.size, card.image.size, 3)}
        else:
            made = {"features": card.inputs["features"].shape[1:]}
        if self.encoder:
            made |= {name: array.shape[1:] for name, array in self.encoder.encode([]).items()}
        taken = {one.name: tuple(one.shape[1:]) for one in self._session.get_inputs()}
        if taken.keys() == card.inputs.keys() and (others := sorted(taken.keys() - made.keys())):
            raise InputError(
                f"{self.file} also takes {some_of(others)}, which a command can't give it. Run it "
                "in ONNX Runtime from your own program"
            )
        if taken != made:
            raise InputError(
                f"{self._card_file} describes the inputs {made}, but {self.file.name} takes {taken}"
            )


@dataclass(frozen=True)
class _Image:
    size: Annotated[int, msgspec.Meta(gt=0)]
    framing: Literal["crop", "squash", "pad"]


@dataclass(frozen=True)
class _Input:
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class _Card:
    """The keys of `card.json` that prediction needs. `docs/serving.md` explains each."""

    format_version: int
    source: dict[str, Any]
    inputs: dict[str, _Input]
    image: _Image | None
    question: QuestionEncoder | None
    activation: Literal["sigmoid", "softmax", "exp", "none"]
    classes: list[str]
    thresholds: list[float] | None
    top_is_present: bool = False
    pieces: WordPieces | None = None

    def __post_init__(self) -> None:
        if not 0 < len(set(self.classes)) == len(self.classes):
            raise ValueError("its classes must be a list of distinct names")
        if self.thresholds is not None and len(self.thresholds) != len(self.classes):
            raise ValueError("it must have one threshold for each class")
        if not (self.image or "features" in self.inputs):
            raise ValueError("it describes neither an image nor region features")
        if self.question and self.question.num_layers < 0:
            raise ValueError("its num_layers must be 0 or more")


class _RegionFiles(Regions):
    """An export knows of no TSV file, so each image's regions are in a `.npy` file."""

    def __init__(self, shape: tuple[int | None, ...]) -> None:
        self._shape = shape

    def require(self, table: Table, rows: Sequence[Record]) -> None:
        for image in dict.fromkeys(row.image for row in rows):
            self._read(image)

    def inputs(self, model: Any, images: Sequence[ImageLike]) -> Tensors:
        return {"features": np.stack([self._read(str(one)) for one in images], dtype=np.float32)}

    def _read(self, path: str) -> NDArray[Any]:
        if path.endswith(".npy"):
            regions = read_npy(path)
            if getattr(regions, "shape", None) == self._shape and regions.dtype.kind == "f":
                return regions
        raise InputError(
            f"{path}: this export takes region features, not pixels or COCO ids. Give a .npy file "
            f"of floats of shape {self._shape}"
        )


def _read_card(path: Path) -> _Card:
    content = read_json(path)
    if isinstance(content.get("format_version"), int):  # First: a newer card may differ in all.
        require_format_version(content, path)
    try:
        return msgspec.convert(content, _Card)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _open_session(file: Path) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError(f"{file}: running it needs more: pip install onnxruntime") from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    try:
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(f"{file}: ONNX Runtime can't open it ({error})") from error

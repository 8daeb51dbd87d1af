"""The files of a run folder, and who may write them. Importing this loads no backend."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from filelock import FileLock, Timeout

from relvit_keras.backbones import hub_cache
from relvit_keras.data.tables.records import Table
from relvit_keras.data.tables.sheets import Hints
from relvit_keras.errors import InputError
from relvit_keras.files import PARTIAL, read_json, write_json
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.language.parser import parser_folder
from relvit_keras.runs.lineage import Lineage, write_lineage
from relvit_keras.runs.migrate import FORMAT_VERSION, TABLE_RULES, upgrade_manifest
from relvit_keras.runs.rows import is_inside, write_rows
from relvit_keras.settings import FIELDS, Settings
from relvit_keras.tasks.sources import source_of

_LOCK = ".lock"
_PACKED = ("run.json", "inherited.json", "model.keras")
_PACKED_IF_ANY = ("metrics.json", "thresholds.json", "familiar.safetensors", "parser.safetensors")


@dataclass(frozen=True)
class ModelFacts:
    """What no setting says of a run's model. `docs/runs.md` explains each."""

    activation: Literal["sigmoid", "softmax", "none"]
    backbone_path: list[int] | None = None
    own_classes: list[str] = field(default_factory=list)
    encoder: QuestionEncoder | None = None
    loss: str | None = None
    optimizer: str | None = None
    relvit: dict[str, Any] | None = None
    decided: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Manifest:
    """`run.json`, which says what a run is. `docs/runs.md` explains each key."""

    table: str
    backend: str
    settings: Settings
    given: list[str]
    versions: dict[str, str]
    labels: list[str]
    concepts: list[str]
    model: ModelFacts
    left_out: list[str] = field(default_factory=list)
    reading: dict[str, Any] = field(default_factory=dict)
    ancestors: list[str] = field(default_factory=list)
    backbone_folder: str | None = None
    packed: bool = False
    format_version: int = FORMAT_VERSION
    table_rules: int = TABLE_RULES
    trusted: bool = False  # Only `migrate` sets this, and it is never written.


# msgspec checks the types of fields, but takes no class with an `InitVar`, as `Settings` has.
_StoredSettings = make_dataclass(
    "settings", [(name, one.type, one.default) for name, one in FIELDS.items()]
)
_StoredHints = msgspec.defstruct(
    "reading",
    [(one.name, bool if one.type == bool | None else str, None) for one in fields(Hints)],
    forbid_unknown_fields=True,
)
_StoredManifest: Any = make_dataclass(
    "manifest", [("settings", _StoredSettings)], bases=(Manifest,), frozen=True
)


def read_manifest(path: Path) -> Manifest:
    content = upgrade_manifest(path, read_json(path))
    try:
        stored = msgspec.convert(content, _StoredManifest)
        msgspec.convert(stored.reading, _StoredHints)
        return Manifest(**vars(stored) | {"settings": Settings(**vars(stored.settings))})
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _member(name: str) -> Any:
    def path(folder: "RunFolder") -> Path:
        if not folder.holds(found := folder.path / name):
            raise InputError(f"{found} is a link that leads out of the run; copy the file in")
        return found

    return property(path)


@dataclass(frozen=True)
class RunFolder:
    """Paths in a run, and the files that describe it. `docs/runs.md` gives the format.

    Attributes:
        hub_name: If `path` is the downloaded copy of a packed run, that one's `hf://` name.
    """

    path: Path
    hub_name: str = ""

    manifest = _member("run.json")
    rows = _member("rows.jsonl")
    inherited = _member("inherited.json")
    model = _member("model.keras")
    checkpoint = _member("checkpoint.safetensors")
    history = _member("history.json")
    metrics = _member("metrics.json")
    thresholds = _member("thresholds.json")
    out_of_fold = _member("out_of_fold.safetensors")
    familiar = _member("familiar.safetensors")
    card = _member("README.md")
    parser = _member("parser.safetensors")
    predictions = _member("predictions")
    report = _member("report.html")
    tensorboard = _member("tensorboard")
    _lock = _member(_LOCK)
    # There until the first checkpoint, to tell one that is yet to come from one that was deleted.
    starting = _member(PARTIAL + "start")

    @classmethod
    def named(cls, name: str | os.PathLike[str]) -> Self:
        """A folder, or `hf://USER/NAME`, which is downloaded unless it has been."""
        if not (isinstance(name, str) and name.startswith(hub_cache.PREFIX)):
            return cls(Path(name))
        return cls(hub_cache.download_files(name, _PACKED, _PACKED_IF_ANY), name)

    @property
    def name(self) -> str:
        return name_of(self.hub_name or self.path)

    def holds(self, path: Path) -> bool:
        # The hub's cache is made of links, and a repository can't add any of its own.
        return bool(self.hub_name) or is_inside(path, self.path)

    @property
    def has_progress(self) -> bool:
        return self.manifest.exists() and (self.checkpoint.exists() or self.model.exists())

    @property
    def has_lost_checkpoint(self) -> bool:
        """Whether it holds a trained model that training could only replace, and not continue."""
        if self.checkpoint.exists() or not self.has_progress:
            return False
        if not self.history.exists():
            return not self.starting.exists()
        if (epochs := self.read_history()[-1]["epoch"]) == 0:
            return self.has_final_scores  # Else it holds only its start, which it makes again.
        return epochs > 1 or not self.starting.exists()

    @property
    def has_final_scores(self) -> bool:
        """Whether `metrics.json` was written after the last epoch."""
        if not self.metrics.exists():
            return False
        written = [path.stat().st_mtime for path in (self.model, self.history) if path.exists()]
        return self.metrics.stat().st_mtime >= max(written, default=0)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of this lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self._lock).acquire(blocking=False)
        except Timeout:
            raise InputError(f"{self.path} is in use: another process is training there") from None
        with held:
            yield

    def require_free(self, table: Table | None = None, resume: bool = False) -> None:
        """Refuse a folder in use, and one that holds anything but a subfolder with the table."""
        if self._lock.exists():
            with self.locked():
                pass
        if self.manifest.exists():
            if resume and read_json(self.manifest).get("packed"):
                raise InputError(f"{self.path} is packed, so it can't resume. Use --init-from")
            if resume:
                return
            raise InputError(
                f"{self.path} already holds a run, and a run is never overwritten. Choose another "
                "folder, or continue this one with train --resume (in Python, resume=True)"
            )
        if self.path.is_file():
            raise InputError(f"{self.path} is a file; a run needs a new or empty folder")
        entries = (
            path for path in self.path.glob("*") if not path.name.startswith((_LOCK, PARTIAL))
        )
        allowed = table.source.parents if table else ()
        if any(Path(os.path.abspath(entry)) not in allowed for entry in entries):
            raise InputError(f"{self.path} is not empty; a run needs a new or empty folder")

    def stamp(self) -> list[int]:
        """Changes when a run starts in the folder, or goes further."""
        paths = self.manifest, self.checkpoint
        return [path.stat().st_mtime_ns for path in paths if path.exists()]

    def create(self, table: Table, manifest: Manifest, inherited: Lineage) -> None:
        self.write_manifest(manifest)
        self.starting.touch()
        write_lineage(self.inherited, inherited)
        write_rows(self.rows, table, source_of(manifest.settings))

    def write_manifest(self, manifest: Manifest) -> None:
        content = {key: value for key, value in asdict(manifest).items() if key != "trusted"}
        write_json(self.manifest, content)

    def read_manifest(self) -> Manifest:
        if not self.manifest.is_file():
            raise InputError(f"{self.path} is not a run: it has no {self.manifest.name}")
        return read_manifest(self.manifest)

    def read_history(self) -> list[dict[str, float]]:
        try:
            return msgspec.json.decode(self.history.read_bytes(), type=list[dict[str, float]])
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"{self.history}: {getattr(error, 'strerror', error)}") from error

    def kept_epoch(self, metric: str) -> int:
        """The epoch that `model.keras` is from; 0 is the model before training."""
        return best_epoch(self.read_history(), f"val_{metric}")


def name_of(run: str | os.PathLike[str]) -> str:
    """The last part of a run's path, or of its name on the hub."""
    if isinstance(run, str) and run.startswith(hub_cache.PREFIX):
        return run.partition("@")[0].rpartition("/")[2]
    return Path(run).resolve().name


def best_epoch(history: Sequence[Mapping[str, float]], score: str) -> int:
    """Ties go to the lower `val_loss`. With no validation scores it is the last."""
    if score not in history[-1]:
        return int(history[-1]["epoch"])
    return int(max(history, key=lambda logs: (logs[score], -logs["val_loss"]))["epoch"])


def require_outside(parser: str, folder: Path) -> None:
    """spaCy runs what a model's files tell it to, so a run or an export may not bring its own."""
    found = parser_folder(parser)
    if os.pardir in found.parts or (found.exists() and is_inside(found, folder)):
        raise InputError(f"{folder} brings its own parser, {parser!r}, which could run code")

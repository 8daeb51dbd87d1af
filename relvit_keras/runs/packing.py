"""A packed run: what prediction needs, and nothing that tells of the rows or of their owner."""

import shutil
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from relvit_keras.backbones import sources
from relvit_keras.data.images import digest
from relvit_keras.errors import InputError
from relvit_keras.files import PARTIAL, write_json
from relvit_keras.runs.calibration import thresholds_file
from relvit_keras.runs.card import model_card
from relvit_keras.runs.familiar import copy_familiarity
from relvit_keras.runs.folder import Manifest, RunFolder, name_of
from relvit_keras.runs.lineage import write_lineage
from relvit_keras.runs.migrate import FORMAT_VERSION
from relvit_keras.runs.parser import parser_if_possible
from relvit_keras.runs.tables import PATHS

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_ONLY_FOR_TRAINING = ("descriptions", "glove", "concepts", "init_from", "recipe")


def pack(run: "Run", folder: Path) -> Path:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is in the way; a packed run needs a new or empty folder")
    lineage, manifest = run.lineage, _without_paths(run.manifest)
    if run.encoder and run.encoder.num_layers:
        parser_if_possible(run)  # It is fitted to the rows, so no later export could do that.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=PARTIAL, dir=folder.parent) as scratch:
        packed = RunFolder(Path(scratch, "run"))
        packed.path.mkdir()
        # Saved anew, as the run's own file may hold an optimizer, or an earlier release's paths.
        run.load_model().save(packed.model)
        if digest(str(run.folder.model)) != run.model_sha256:
            raise InputError(f"{run.folder.path} is still training. Pack it once that has ended")
        ancestors = [run.model_sha256, *manifest.ancestors]
        packed.write_manifest(replace(manifest, ancestors=ancestors))
        write_lineage(packed.inherited, lineage)
        if run.task.has_thresholds:
            sha256 = digest(str(packed.model))
            write_json(packed.thresholds, thresholds_file(run) | {"model_sha256": sha256})
            copy_familiarity(run, packed, sha256)
        if scores := run.stored_scores():
            write_json(packed.metrics, scores)
        if run.folder.parser.exists():
            shutil.copyfile(run.folder.parser, packed.parser)
        card = model_card(run, manifest.settings, name_of(folder))
        packed.card.write_text(card, encoding="utf-8", errors="backslashreplace")
        if folder.exists():  # It may be the working directory, which must not be replaced.
            for path in sorted(packed.path.iterdir(), key=packed.manifest.__eq__):
                shutil.move(path, folder)
        else:
            packed.path.rename(folder)
    return folder


def _without_paths(manifest: Manifest) -> Manifest:
    """The files that only training reads go unnamed. The others keep their last name."""
    settings, facts = manifest.settings, manifest.model
    unnamed: dict[str, Any] = dict.fromkeys(_ONLY_FOR_TRAINING)
    named: dict[str, Any] = {
        name: _last_name(value)
        for name in ("backbone", "text_encoder", "parser", "regions")
        if (value := getattr(settings, name))
    }
    if facts.encoder:
        encoder = replace(facts.encoder, parser=_last_name(facts.encoder.parser))
        facts = replace(facts, encoder=encoder)
    return replace(
        manifest,
        table="",
        settings=replace(settings, **unnamed, **named),
        model=facts,
        concepts=[],
        left_out=[],
        reading={name: value for name, value in manifest.reading.items() if name not in PATHS},
        backbone_folder=None,
        packed=True,
        format_version=FORMAT_VERSION,
    )


def _last_name(name: str) -> str:
    path = PureWindowsPath(name)  # It reads either system's paths.
    is_path = len(path.parts) > 1 and not (sources.is_preset(name) or name.startswith(sources.OWN))
    return f"./{path.name}" if is_path else name

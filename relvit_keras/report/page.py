"""The report: one HTML file, with no script and nothing to fetch."""

import base64
import io
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from relvit_keras.data.tables.records import Record
from relvit_keras.errors import InputError
from relvit_keras.files import replacing, without_folders
from relvit_keras.metrics.bootstrap import FEW_ROWS
from relvit_keras.report.features import plot_features, plot_matches
from relvit_keras.report.plots import (
    final_scores,
    plot_dictionary,
    plot_losses,
    plot_scores,
    worst_mistakes,
)
from relvit_keras.report.routing import plot_routing
from relvit_keras.report.sample import NotApplicable
from relvit_keras.report.tables import (
    confusions,
    measurements,
    overfitting,
    score_tables,
    used_settings,
)
from relvit_keras.runs.audit import has_frozen_features
from relvit_keras.runs.calibration import figures_of
from relvit_keras.runs.explanation import explain
from relvit_keras.runs.run import Run

_PLOTS = {
    "losses": plot_losses,
    "classes": plot_scores,
    "dictionary": plot_dictionary,
    "features": plot_features,
    "matches": plot_matches,
    "routing": plot_routing,
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
)
_PICTURES = 8
_MOST_AUDITED = 5000
_COLD = 0.35
# In a message, an absolute path up to its last name. A path may hold spaces, and ends before ": ".
_FOLDERS = re.compile(r"""(?<![^\s'"(])(?:[A-Za-z]:)?[\\/](?:(?:(?!: ).)*[\\/])?""")


def write_report(
    run: Run,
    out: str | os.PathLike[str] | None = None,
    *,
    table: str | os.PathLike[str] | None = None,
    **reading: Any,
) -> Path:
    """Write a run's report as one HTML file, and return its path.

    If a section needs a file that is missing, such as an image or the checkpoint, the page says so
    and shows the other sections.

    Args:
        run: From `load_run` or `train`.
        out: An `.html` file, or a folder for `report.html`. By default the run's folder.
        table: Any labelled table to report on, as for `Run.evaluate`. By default the run's rows.
        **reading: How to read `table`: `image_column` and the like, as for `data.load_table`.
    """
    if run.manifest.packed:
        raise InputError(f"{run.folder.name} is packed. Report on the run that it came from")
    path = _destination(out) if out else run.folder.report
    run, title = run.on_table(table, reading) if table else run, run.folder.name
    if run.other_table:
        final_scores(run)  # A table that can't be scored is refused, as by `evaluate`.
        title += f" on {run.other_table.source.name}"
    parts: dict[str, Any] = {}
    faults: dict[str, list[str]] = {}

    def add(name: str, make: Callable[[Run], Any]) -> None:
        try:
            part = make(run)
            parts[name] = _as_svg(part) if isinstance(part, Figure) else part
        except NotApplicable:
            pass
        except InputError as error:
            faults.setdefault(error.problems[0], []).append(name)

    tables = {
        "scores": score_tables,
        "overfitting": overfitting,
        "thresholds": figures_of,
        "mistakes": _mistakes,
        "doubts": _doubts,
        "confusions": confusions,
        "measured": measurements,
    }
    for name, make in tables.items():
        add(name, make)
    for name, plot in _PLOTS.items():
        if plot is not plot_matches or run.settings.aux != "none":  # It is about RelViT's loss.
            add(name, plot)
    for fault, names in faults.items():
        warnings.warn(f"the report lacks its {', '.join(names)}: {fault}", stacklevel=2)

    page = _TEMPLATES.get_template("page.html").render(
        parts,
        name=title,
        settings=_without_paths(used_settings(run)),
        metric=run.task.metric_title,
        few_rows=FEW_ROWS,
        faults=[(_FOLDERS.sub("", fault), names) for fault, names in faults.items()],
    )
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    return path


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return without_folders(value) if isinstance(value, str) else value


def _destination(out: str | os.PathLike[str]) -> Path:
    path = Path(out).expanduser()
    if path.is_dir() or not path.suffix:
        path /= "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: the report is a web page; end its name with .html")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _mistakes(run: Run) -> list[dict[str, Any]]:
    def picture(row: Record, guess: str) -> str:
        return _picture(run, row.image, explain(run, run.task.queries([row]), guess))

    has_pixels = run.source.has_pixels
    return [
        mistake._asdict()
        | {"name": _file_name(mistake.row.image)}
        | {"picture": picture(mistake.row, mistake.guess) if has_pixels else None}
        for mistake in worst_mistakes(run)
    ]


def _doubts(run: Run) -> dict[str, Any]:
    """The first findings of `audit`, where that needs no other backbone and is quick."""
    is_suited = run.task.has_thresholds and has_frozen_features(run) and not run.other_table
    if not (is_suited and len(run.rows) <= _MOST_AUDITED):
        raise NotApplicable("this run is not audited unasked")

    def shown(image: str) -> dict[str, str]:
        return {"name": _file_name(image), "picture": _picture(run, image)}

    entries = run.audit()
    labels = [x for x in entries if x["suggested"] is not None][:_PICTURES]
    twins = [x for x in entries if x["duplicate_of"]][: _PICTURES // 2]
    return {
        "labels": [x | shown(x["image"]) for x in labels],
        "twins": [(x | shown(x["image"]), shown(x["duplicate_of"])) for x in twins],
    }


def _file_name(image: str) -> str:
    return PureWindowsPath(image).name  # It reads either system's paths.


def _picture(run: Run, image: str, heat: NDArray[Any] | None = None) -> str:
    """As the model sees it, and darker where it is cold."""
    (pixels,) = run.source.pixels([image])
    if heat is not None and heat.any():
        pixels = pixels * (_COLD + (1 - _COLD) * heat[..., None])
    picture = Image.fromarray(pixels.round().astype("uint8"))
    picture.thumbnail((224, 224))
    picture.save(file := io.BytesIO(), "PNG")
    return _data_url("image/png", file)


def _as_svg(figure: Figure) -> str:
    """With its text as text, so that the browser's fonts draw every script."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return _data_url("image/svg+xml", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"

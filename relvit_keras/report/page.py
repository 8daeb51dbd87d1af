"""The report: one HTML file, with no script and nothing to fetch."""

import base64
import io
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from relvit_keras.errors import InputError
from relvit_keras.report.features import plot_features, plot_matches
from relvit_keras.report.measurements import measure
from relvit_keras.report.mistakes import worst_mistakes
from relvit_keras.report.routing import plot_routing
from relvit_keras.report.sample import NotApplicable, sample_of
from relvit_keras.report.scores import plot_scores
from relvit_keras.report.tables import confusions, score_tables
from relvit_keras.report.training import plot_dictionary, plot_losses
from relvit_keras.runs.run import Run, contents_of, with_images_of
from relvit_keras.writing import replacing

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
        table: The run's table in its new place, if the images have moved.
        **reading: How to read `table`: `image_column` and the like, as for `data.load_table`.
    """
    path = _destination(out) if out else contents_of(run).folder.report
    run = with_images_of(run, table, reading) if table else run
    contents = contents_of(run)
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
        "mistakes": _mistakes,
        "confusions": confusions,
        "measured": measure,
    }
    for name, make in tables.items():
        add(name, make)
    for name, plot in _PLOTS.items():
        add(name, plot)
    for fault, names in faults.items():
        warnings.warn(f"the report lacks its {', '.join(names)}: {fault}", stacklevel=2)

    page = _TEMPLATES.get_template("page.html").render(
        parts,
        name=contents.folder.path.resolve().name,
        settings={name: value for name, value in asdict(run.settings).items() if value is not None},
        metric=contents.task.metric_title,
        faults=faults,
    )
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    return path


def _destination(out: str | os.PathLike[str]) -> Path:
    path = Path(out).expanduser()
    if path.is_dir() or not path.suffix:
        path /= "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: the report is a web page; end its name with .html")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _mistakes(run: Run) -> list[dict[str, Any]]:
    def picture(row: Any) -> str:
        image = Image.fromarray(sample_of(run).pixels([row])[0].round().astype("uint8"))
        image.thumbnail((224, 224))
        image.save(file := io.BytesIO(), "PNG")
        return _data_url("image/png", file)

    has_pixels = contents_of(run).source.has_pixels
    return [
        {"picture": picture(mistake.row) if has_pixels else None, **mistake._asdict()}
        for mistake in worst_mistakes(run)
    ]


def _as_svg(figure: Figure) -> str:
    """With its text as text, so that the browser's fonts draw every script."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return _data_url("image/svg+xml", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"

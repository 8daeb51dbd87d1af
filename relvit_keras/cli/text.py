"""Results, as people read them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from relvit_keras.data.records import Record, Table
from relvit_keras.errors import some_of
from relvit_keras.training.settings import Settings

_Scores = Mapping[str, Mapping[str, Any]]


def plan(table: Table, settings: Settings) -> str:
    rows = ", ".join(f"{len(table.rows(split)):,} {split}" for split in table.splits)
    return (
        f"{len(table.labels)} labels; rows: {rows}. Training {settings.backbone} at "
        f"{settings.image_size} px for {settings.epochs} epochs, with aux {settings.aux}."
    )


def scores(results: _Scores) -> str:
    protocol = next(iter(results.values()))["protocol"]
    rows = [
        [split, f"{score['rows']:,}", _percent(score["map"]), _percent(score["chance"])]
        for split, score in results.items()
    ]
    parts = [_table(["split", "rows", f"mAP ({protocol})", "chance"], rows)]

    labels = sorted({label for score in results.values() for label in score.get("per_class", ())})
    if labels:
        rows = [
            [label, *(_percent(score["per_class"].get(label)) for score in results.values())]
            for label in labels
        ]
        parts.append(_table(["AP", *results], rows))
    reasons = {"no_positives": "no positive row for", "unknown_labels": "the model doesn't know"}
    notes = [
        f"{split}: left out of the mean, as {reason} {some_of(score[key], most=20)}"
        for split, score in results.items()
        for key, reason in reasons.items()
        if score[key]
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def predictions(results: Sequence[Mapping[str, Any]]) -> str:
    lines = []
    for result in results:
        lines.append(result["image"])
        lines += [f"  {guess['score']:.3f}  {guess['label']}" for guess in result["predictions"]]
    return "\n".join(lines)


def demo(
    out: Path, results: _Scores, examples: Sequence[Record], guesses: Sequence[Mapping[str, Any]]
) -> str:
    rows = [
        [Path(row.image).name, row.labels[0], best["label"], f"{best['score']:.2f}"]
        for row, (best,) in zip(examples, (guess["predictions"] for guess in guesses), strict=True)
    ]
    first = out / "scenes" / "images" / rows[0][0]
    return "\n\n".join(
        [
            _table(["held-out scene", "truth", "prediction", "score"], rows),
            scores(results),
            f"The run is in {out}. Try: relvit predict {out} {first}",
        ]
    )


def check(report: Mapping[str, Any]) -> str:
    parts = []
    if counts := report["counts"]:
        rows = [
            [label, *(f"{column[label]:,}" for column in counts.values())]
            for label in report["labels"]
        ]
        rows.append(["(rows)", *(f"{size:,}" for size in report["splits"].values())])
        parts.append(_table(["label", *counts], rows))
    if size := report["dictionary"]:
        parts.append(
            f"The dictionary will take {size['bytes'] / 1e6:,.1f} MB of memory: "
            f"{size['concepts']:,} concepts x {size['queue_size']} images x "
            f"{size['tokens']} tokens x {size['channels']} channels."
        )
    findings = [f"warning: {warning}" for warning in report["warnings"]]
    findings += [f"problem: {problem}" for problem in report["problems"]] or ["No problems."]
    return "\n\n".join([*parts, "\n".join(findings)])


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    # Labels are text: 007 must not print as 7.
    alignment = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(rows, header, disable_numparse=True, colalign=alignment)

"""Results, as people read them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from tabulate import tabulate

from relvit_keras.choices import reads_text
from relvit_keras.data.tables.records import Record
from relvit_keras.errors import counted, some_of
from relvit_keras.metrics.paired import with_kinds
from relvit_keras.runs.folder import best_epoch
from relvit_keras.settings import Settings

_Scores = Mapping[str, Mapping[str, Any]]
_AUDITED = 20


class Outcome(NamedTuple):
    """`text` may come in pieces, each printed as soon as it is made."""

    result: Any
    text: str | Iterable[str]
    failed: bool = False


def scores(results: _Scores) -> str:
    """A table for the metric that the results hold."""
    first, tables = next(iter(results.values())), {"accuracy": _accuracies, "map": _precisions}
    return next(table(results) for metric, table in tables.items() if metric in first)


def _accuracies(results: _Scores) -> str:
    rows = [
        [name, f"{part['rows']:,}", _percent(part["accuracy"]), _range(part.get("interval"))]
        + [_percent(part[column]) for column in ("question_only", "most_frequent")]
        for split, score in results.items()
        for name, part in _with_types(split, score).items()
    ]
    notes = [
        f"{split}: the model can't answer {some_of(score['unknown_labels'], most=20)}"
        for split, score in results.items()
        if score["unknown_labels"]
    ]
    header = ["split", "rows", "accuracy", "95% interval", "question only", "most frequent"]
    table = _table(header, rows)
    return "\n\n".join(filter(None, [table, _per_class("answer", results), "\n".join(notes)]))


def _with_types(split: str, score: Mapping[str, Any]) -> _Scores:
    """A type that holds every row would only repeat the split."""
    return {split: score} | {
        f"{split}: {kind}": part
        for kind, part in score["per_type"].items()
        if part["rows"] < score["rows"]
    }


def _per_class(title: str, results: _Scores) -> str:
    labels = sorted({label for score in results.values() for label in score.get("per_class", ())})

    def cell(score: Mapping[str, Any], label: str) -> str:
        if label not in score["per_class"]:
            return "-"
        is_rough = label in score["few_rows"]
        doubt = "few rows" if is_rough else _range(score["per_class_interval"][label])
        return f"{_percent(score['per_class'][label])} ({doubt})"

    rows = [[label, *(cell(score, label) for score in results.values())] for label in labels]
    return _table([title, *results], rows) if rows else ""


def _precisions(results: _Scores) -> str:
    protocol = next(iter(results.values()))["protocol"]
    has_top1 = all("top1" in score for score in results.values())
    rows = [
        [name, f"{score['rows']:,}", _percent(part["map"]), _range(part.get("interval"))]
        + [_percent(part["chance"])]
        + [_percent(part.get("top1")), _range(part.get("top1_interval"))] * has_top1
        for split, score in results.items()
        for name, part in with_kinds(split, score).items()
    ]
    header = ["split", "rows", f"mAP ({protocol})", "95% interval", "chance"]
    parts = [
        _table(header + ["top-1", "95% interval"] * has_top1, rows),
        _zero_shot(results),
        _per_class("AP", results),
    ]
    reasons = {"no_positives": "no positive row for", "unknown_labels": "the model doesn't know"}
    notes = [
        f"{split}: left out of the mean, as {reason} {some_of(score[key], most=20)}"
        for split, score in results.items()
        for key, reason in reasons.items()
        if score[key]
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _zero_shot(results: _Scores) -> str:
    titles = {
        "seen_top1": "seen",
        "unseen_top1": "unseen",
        "harmonic_mean": "harmonic mean",
        "best_harmonic_mean": "at the best bias",
        "auc": "AUC",
    }
    rows = [
        [f"{split}: {title}", _percent(found[key]), _range(found.get(f"{key}_interval"))]
        for split, score in results.items()
        if (found := score.get("zero_shot"))
        for key, title in titles.items()
    ]
    return _table(["", "top-1", "95% interval"], rows) if rows else ""


def regression(logs: Mapping[str, float], settings: Settings, results: _Scores) -> str:
    """How a run with `folds` was fitted."""
    chosen = f"an L2 penalty of {logs['penalty']:g}"
    if reads_text(settings.head):
        chosen += f" and the prompt {settings.prompt!r}" if logs["has_words"] else " and no words"
    if not (folds := results.get("val", {}).get("folds")):
        return f"The head was fitted to the training rows, with {chosen}."
    return (
        f"The head was fitted to all training rows, with {chosen}. Each row of val was scored by a "
        f"fit that left it out, in {counted(folds, 'fold')}."
    )


def start(history: Sequence[Mapping[str, float]], settings: Settings) -> str:
    """What the run scored before its first epoch, if it had a model by then."""
    first, *epochs = history
    if first["epoch"] or "val_map" not in first:
        return ""
    words, probe = "the labels' words alone", "a linear probe on the frozen backbone"
    if settings.init_from:
        words = "the run that it started from"
    starts = {words: first.get("words_val_map"), probe: first.get("probe_val_map")}
    starts[words if reads_text(settings.head) and starts[words] is None else probe] = first[
        "val_map"
    ]
    found = [f"{score:.1f} from {source}" for source, score in starts.items() if score is not None]
    scores, best = " and ".join(found), best_epoch(history, "val_map")
    kept = "the better of the two" if len(found) > 1 else "that model"
    verdict = (
        f" The run keeps epoch {best}, at {history[best]['val_map']:.1f}."
        if best
        else f" No epoch did better, so the run keeps {kept}."
    )
    return f"Before any epoch, the mAP on val was {scores}." + verdict * bool(epochs)


def benchmark_scores(title: str, result: Mapping[str, Any], most: int | None = None) -> str:
    """Any breakdown of more than `most` parts is left out."""

    def rows(scores: Mapping[str, Any], above: str) -> Iterator[list[str]]:
        for name, value in scores.items():
            if isinstance(value, Mapping):
                if most is None or len(value) <= most:
                    yield from rows(value, f"{above}{name}: ")
            else:
                is_score = value is None or isinstance(value, float)
                yield [above + name, _percent(value) if is_score else str(value)]

    return _table([title, "score"], list(rows(result, "")))


def predictions(results: Sequence[Mapping[str, Any]]) -> str:
    lines = []
    for result in results:
        lines.append(": ".join(result[key] for key in ("image", "question") if key in result))
        lines += [f"  {guess['score']:.3f}  {guess['label']}" for guess in result["predictions"]]
        if result.get("unfamiliar"):
            lines.append("  present: (none), as the image is unfamiliar")
        elif "present" in result:
            lines.append(f"  present: {', '.join(result['present']) or '(none)'}")
    return "\n".join(lines)


def thresholds(report: Mapping[str, Any]) -> str:
    columns = ("precision", "recall", "f1")
    rows = [
        [label, f"{x['threshold']:.4g}", f"{x['positives']:,}", *(_percent(x[c]) for c in columns)]
        for label, x in report["classes"].items()
    ]
    reasons = {
        "no_positives": "With no positive row:",
        "out_of_reach": "Short of that precision:",
    }
    notes = [
        f"{why} {some_of(report[key], most=20)}" for key, why in reasons.items() if report[key]
    ]
    if sharing := report["shared"]["labels"]:
        notes.append(f"These share one threshold: {some_of(sharing, most=20)}")
    if report["top_is_present"]:
        notes.append("Every row has a label, so an image's best label is always present.")
    if found := report.get("unseen_bias"):
        notes.append(
            f"Unseen labels' logits gain {found['bias']:+.2f}, which takes the harmonic mean of "
            f"seen and unseen top-1 from {found['before']:.1f} to {found['after']:.1f}."
        )
    notes.append(f"Chosen on these {report['rows']:,} validation rows; others will score lower.")
    table = _table(["label", "threshold", "positives", "precision", "recall", "F1"], rows)
    return f"{table}\n\n" + "\n".join(notes)


def audit(entries: Sequence[Mapping[str, Any]]) -> str:
    doubtful = [entry for entry in entries if entry["suggested"] is not None]
    twins = [entry for entry in entries if entry["duplicate_of"]]
    rows = [
        [
            x["image"],
            x["split"],
            "|".join(x["labels"]) or "(none)",
            x["suggested"] or "(none)",
            f"{x['score']:.3f}",
        ]
        for x in doubtful[:_AUDITED]
    ]
    pairs = [f"{x['image']} ({x['split']}) is nearly {x['duplicate_of']}" for x in twins[:_AUDITED]]
    parts = [
        f"Other labels would fit {counted(len(doubtful), 'row')} better.",
        _table(["image", "split", "labels", "suggested", "score"], rows) if rows else "",
        f"A near-duplicate in another split or fold was found for {counted(len(twins), 'image')}.",
        "\n".join(pairs),
        "--csv FILE lists them all." if max(len(doubtful), len(twins)) > _AUDITED else "",
    ]
    return "\n\n".join(filter(None, parts))


def agreement(found: Mapping[str, Any] | None) -> str:
    """Of an export's `ask` with its run. A model that is not routed has no parser to differ by."""
    if found is None:
        return "The signature ask takes raw questions, and answers as the run does."
    if found["layouts"] is None:
        return "The signature ask takes raw questions. Its agreement with the run was not measured."
    answer = "" if found["answers"] is None else f"answer on {found['answers']:.1f}% and its "
    return (
        f"The signature ask gives the run's {answer}layout on {found['layouts']:.1f}% of "
        f"{found['questions']:,} validation questions."
    )


def verification(report: Mapping[str, Any]) -> str:
    problems = "\n".join(f"problem: {problem}" for problem in report["problems"])
    return problems or (
        f"The server agrees with the run on {report['rows']} rows: scores differ by at most "
        f"{report['largest_difference']:.1g}."
    )


def demo(
    title: str,
    out: Path,
    results: _Scores,
    examples: Sequence[Record],
    guesses: Sequence[Mapping[str, Any]],
    page: Path,
) -> str:
    rows = [
        [
            f"{Path(row.image).name} {row.question or ''}",
            row.labels[0],
            best["label"],
            f"{best['score']:.2f}",
        ]
        for row, (best,) in zip(examples, (guess["predictions"] for guess in guesses), strict=True)
    ]
    first = examples[0]
    command = f"relvit predict {out} {out / 'scenes' / 'images' / Path(first.image).name}"
    command += f" --question {quote(first.question)}" if first.question else ""
    return "\n\n".join(
        [
            title,
            _table(["held-out scene", "truth", "prediction", "score"], rows),
            scores(results),
            f"Open {page} to see what it learned. Try: {command}",
        ]
    )


def split(path: Path, result: Mapping[str, Any], rule: str) -> str:
    rows = [[name, f"{size:,}"] for name, size in result["splits"].items()]
    return (
        f"{_table(['split', 'rows'], rows)}\n\n{rule}, which leaves out {result['left_out']:,} "
        f"rows. The table is {path}"
    )


def comparison(result: Mapping[str, Any]) -> str:
    rows, findings, baseline = [], [], result["baseline"]
    for split, variants in result["splits"].items():
        for name, found in variants.items():
            gap = ["", ""]
            if name != baseline:
                gap[0] = f"{found['difference']:+.2f}"
            if found.get("interval"):
                gap[1] = "{:+.2f} to {:+.2f}".format(*found["interval"])
                link = "of" if found["verdict"] == "within noise" else "than"
                findings.append(f"On {split}, {name} is {found['verdict']} {link} {baseline}.")
            elif name != baseline:
                findings.append(f"On {split}, {name} needs more seeds to be told from noise.")
            figures = _percent(found["mean"]), _percent(found["sd"])
            rows.append([split, name, *figures, f"{result['seconds'][name]:.0f}", *gap])
    findings += [
        f"{count} run(s) of {name} kept the model from before training, which no epoch beat."
        for name, count in result["kept_epoch_0"].items()
        if count
    ]
    metric = {"map": "mAP"}.get(result["metric"], result["metric"])
    header = ["split", "variant", metric, "sd", "s a run", "difference", "95% interval"]
    title = f"Means over {len(result['seeds'])} seed(s), and paired differences from {baseline}."
    return "\n\n".join([title, _table(header, rows), "\n".join(findings)])


def check(report: Mapping[str, Any]) -> str:
    parts = []
    if counts := report["counts"]:
        rows = [
            [label, *(f"{column[label]:,}" for column in counts.values())]
            for label in report["labels"]
        ]
        rows.append(["(rows)", *(f"{size:,}" for size in report["splits"].values())])
        parts.append(_table(["label", *counts], rows))
    if store := report["stored_features"]:
        parts.append(
            f"The frozen backbone's features of {store['images']:,} images will take "
            f"{store['bytes'] / 1e6:,.1f} MB of disk."
        )
    if views := report.get("stored_views"):
        parts.append(
            f"The frozen blocks' output for {views['views']} views of each image will take about "
            f"{views['bytes'] / 1e6:,.1f} MB of disk."
            + " That is over half of what is free, so by default it is not stored."
            * (not views["fits"])
        )
    if size := report["dictionary"]:
        parts.append(
            f"With --aux relvit, the dictionary will take {'at most ' * size['at_most']}"
            f"{size['bytes'] / 1e6:,.1f} MB of memory: {size['concepts']:,} concepts x "
            f"{size['queue_size']} images x {size['tokens']} tokens x {size['channels']} channels."
        )
    findings = [f"warning: {warning}" for warning in report["warnings"]]
    findings += [f"problem: {problem}" for problem in report["problems"]] or ["No problems."]
    return "\n\n".join([*parts, "\n".join(findings)])


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _range(interval: Sequence[float] | None) -> str:
    return "{:.1f} to {:.1f}".format(*interval) if interval else "-"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    # Labels are text: 007 must not print as 7.
    alignment = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(rows, header, disable_numparse=True, colalign=alignment)

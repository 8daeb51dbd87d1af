"""The report's tables, and what it says of them in words."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from statistics import mean
from typing import Any

from relvit_keras.choices import is_pair, reads_text
from relvit_keras.errors import counted, some_of
from relvit_keras.metrics.bootstrap import FEW_ROWS
from relvit_keras.metrics.paired import headlines
from relvit_keras.report.measurements import measure
from relvit_keras.report.plots import final_scores, rows_by_class
from relvit_keras.report.sample import sample_of
from relvit_keras.runs.run import Run
from relvit_keras.settings import DECLARED, names_with
from relvit_keras.tasks.models import KINDS, ROUTED_MODELS

_CONFUSIONS = 10
_OVERFIT_POINTS = 10


def score_tables(run: Run) -> dict[str, Any]:
    results, task = final_scores(run), run.task
    by_class = {split: scores.get("per_class", {}) for split, scores in results.items()}
    class_lists = {  # HICO's rare and unseen classes.
        f"{split}: {key.removeprefix('map_').replace('_', ' ')}": score
        for split, scores in results.items()
        for key, score in scores.items()
        if key.startswith("map_")
    }
    counts = rows_by_class(run) if any(by_class.values()) else Counter()
    tables = {
        "splits": headlines(results) | class_lists,
        "intervals": headlines(results, "interval"),
        "folds": {split: scores.get("folds") for split, scores in results.items()},
        "class_intervals": {split: x.get("per_class_interval", {}) for split, x in results.items()},
        "blind": headlines(results, task.blind_metric),
        "rows": {split: scores.get("rows") for split, scores in results.items()},
        "unscored": {split: scores.get("no_positives") for split, scores in results.items()},
        "zero_shot": {split: x["zero_shot"] for split, x in results.items() if "zero_shot" in x},
        "by_class": by_class,
        "labels": sorted(set().union(*by_class.values())),
        "counts": counts,
    }
    is_paired = tables["labels"] and all(map(is_pair, run.labels))
    sides = {"verb": 0, "object": 1} if is_paired else {}
    by_part = {name: _by_part(by_class, counts, side) for name, side in sides.items()}
    return tables | {"by_part": by_part, "verdict": " ".join(_verdict(tables, task.metric_title))}


def confusions(run: Run) -> list[tuple[str, str, int, int]]:
    """The commonest (label, wrong best guess, how often, of how many rows with that label)."""
    sample = sample_of(run)
    guesses = [run.labels[best] for best in sample.label_scores.argmax(axis=1)]
    totals = Counter(label for row in sample.rows for label in row.labels)
    wrong = Counter(
        (label, guess)
        for row, guess in zip(sample.rows, guesses, strict=True)
        if guess not in row.labels
        for label in row.labels
    )
    return [(*pair, count, totals[pair[0]]) for pair, count in wrong.most_common(_CONFUSIONS)]


def _by_part(
    by_class: Mapping[str, Mapping[str, float]], counts: Mapping[Any, int], side: int
) -> dict[str, dict[str, tuple[float, int]]]:
    """For each verb or object, and each split: the mean score of its pairs, and their rows."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for split, scores in by_class.items():
        for label in scores:
            found[label.split(":")[side]][split].append(label)
    return {
        part: {
            split: (mean(by_class[split][x] for x in own), sum(counts[split, x] for x in own))
            for split, own in found[part].items()
        }
        for part in sorted(found)
    }


def _verdict(tables: Mapping[str, Any], metric: str) -> Iterator[str]:
    """Of the test rows, or else of the last split that is scored."""
    scores, blind = tables["splits"], tables["blind"]
    if not (splits := [split for split in tables["rows"] if split in scores]):
        return
    split = "test" if "test" in splits else splits[-1]
    yield f"On {split}, the {metric} is {scores[split]:.1f}."
    if interval := tables["intervals"].get(split):
        yield "On other rows like these, expect {:.1f} to {:.1f}.".format(*interval)
    if split in blind:
        gain = scores[split] - blind[split]
        side = f"{gain:.1f} points above" if gain > 0 else "no better than"
        yield f"That is {side} the {blind[split]:.1f} of ignoring the image."
    if (unseen := scores.get(f"{split}: unseen")) is not None:
        seen = scores[f"{split}: seen"]
        yield f"Labels that training never saw score {unseen:.1f}, and the others {seen:.1f}."
    if labels := tables["by_class"][split]:
        known = [label for label in labels if tables["counts"][split, label] >= FEW_ROWS]
        if len(known) > 1:
            lowest = min(known, key=labels.__getitem__)
            yield f"The weakest class is {lowest}, at {labels[lowest]:.1f}."
        if few := len(labels) - len(known):
            yield (
                f"{few:,} of its {len(labels):,} classes have under {FEW_ROWS} rows, "
                "which is too few to judge them by."
            )
    if unscored := tables["unscored"][split]:
        yield f"The score leaves out {some_of(unscored)}, for lack of a row to score."
    if folds := tables["folds"][split]:
        yield f"These are training rows, scored by cross-validation in {counted(folds, 'fold')}."
    elif split.lower() in ("val", "valid", "validation"):
        yield "If these rows chose the epoch or the settings, new ones will score lower."


def overfitting(run: Run) -> str:
    """A remark, if the last epoch scores far higher on its training rows than on the others."""
    history, metric = run.folder.read_history(), run.task.metric
    own, held_out = history[-1].get(metric), history[-1].get(f"val_{metric}")
    if own is None or held_out is None or own - held_out < _OVERFIT_POINTS:
        return ""
    return (
        f"The model overfits: in the last epoch, its {run.task.metric_title} was {own:.1f} on the "
        f"training rows and {held_out:.1f} on the validation rows. More rows, or fewer trainable "
        "blocks, would narrow that gap."
    )


def measurements(run: Run) -> dict[str, float]:
    """Those of the methods that the run uses."""
    settings = run.settings
    is_guided = settings.aux != "none"
    if not (is_guided or (settings.model in ROUTED_MODELS and settings.routing != "none")):
        return {}
    return {key: value for key, value in measure(run).items() if is_guided or "routed" in key}


def used_settings(run: Run) -> dict[str, Any]:
    """Those that had an effect on it."""
    settings, unused = run.settings, set()
    if settings.aux == "none":
        unused |= {name for name, declared in DECLARED.items() if declared.relvit}
    if not settings.uses_concepts:
        unused |= {"max_concepts", "queue_size", "sampling", "dictionary_dtype"}
    if not (settings.uses_concepts or "parser" in run.manifest.versions):
        unused.add("parser")
    if settings.folds:
        unused |= {*names_with(of_epochs=True), "backbone_learning_rate", "checkpoint_minutes"}
    if settings.exclusive == "on":
        unused |= {"pos_weight", "factored_loss"}
    if not reads_text(settings.head):
        unused.add("prompt")
    return {
        name: value
        for name, value in asdict(settings).items()
        if settings.model in (DECLARED[name].models or KINDS)
        and name not in unused
        and value not in (None, ())
    }

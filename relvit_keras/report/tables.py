"""The page's tables of scores, and its verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import mean
from typing import Any

from relvit_keras.choices import is_pair
from relvit_keras.metrics.parts import headlines
from relvit_keras.report.sample import sample_of
from relvit_keras.report.scores import final_scores
from relvit_keras.runs.run import Run, contents_of

_CONFUSIONS = 10
_FEW_ROWS = 10


def score_tables(run: Run) -> dict[str, Any]:
    results, task = final_scores(run), contents_of(run).task
    by_class = {split: scores.get("per_class", {}) for split, scores in results.items()}
    class_lists = {  # HICO's rare and unseen classes.
        f"{split}: {key.removeprefix('map_').replace('_', ' ')}": score
        for split, scores in results.items()
        for key, score in scores.items()
        if key.startswith("map_")
    }
    records = contents_of(run).rows.records if any(by_class.values()) else ()
    counts = Counter((row.split, label) for row in records for label in row.labels)
    tables = {
        "splits": headlines(results) | class_lists,
        "blind": headlines(results, task.blind_metric),
        "rows": {split: scores.get("rows") for split, scores in results.items()},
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
    if split in blind:
        gain = scores[split] - blind[split]
        side = f"{gain:.1f} points above" if gain > 0 else "no better than"
        yield f"That is {side} the {blind[split]:.1f} of ignoring the image."
    if (unseen := scores.get(f"{split}: unseen")) is not None:
        seen = scores[f"{split}: seen"]
        yield f"Labels that training never saw score {unseen:.1f}, and the others {seen:.1f}."
    if labels := tables["by_class"][split]:
        few = sum(tables["counts"][split, label] < _FEW_ROWS for label in labels)
        if few:
            yield (
                f"{few:,} of its {len(labels):,} classes have under {_FEW_ROWS} rows, "
                "so their own scores are rough."
            )
    if split.lower() in ("val", "valid", "validation"):
        yield "If these rows chose the epoch or the settings, new ones will score lower."

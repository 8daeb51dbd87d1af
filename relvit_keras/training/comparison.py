"""Several variants, each trained over the same seeds."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from relvit_keras.data.tables.records import VAL, Table
from relvit_keras.errors import InputError
from relvit_keras.files import read_json, write_json
from relvit_keras.metrics.paired import headlines, paired_difference, spread
from relvit_keras.runs.evaluation import evaluate, score_split
from relvit_keras.runs.folder import RunFolder
from relvit_keras.runs.migrate import TABLE_RULES, as_comparison_began, require_comparable
from relvit_keras.runs.rows import read_rows
from relvit_keras.runs.run import Run, load_run
from relvit_keras.settings import Settings, names_with, with_defaults
from relvit_keras.tasks.sources import source_of
from relvit_keras.tasks.tables import task_of
from relvit_keras.training.checkpoint import restore_part
from relvit_keras.training.spec import Parts, RunSpec
from relvit_keras.training.train import launch

_log = logging.getLogger(__name__)


def compare(
    table: Table,
    variants: Mapping[str, Settings],
    out: str | os.PathLike[str],
    seeds: int = 5,
    *,
    validation_only: bool = False,
    skip_bad_images: bool = False,
) -> dict[str, Any]:
    """Train each variant with several seeds, and compare its scores with the first variant's.

    For a given seed, all variants see the same rows in the same order. If you call it again with
    the same `out`, it continues where it stopped, and you can add seeds or variants.

    Args:
        table: A table from `load_table`. All runs share its splits.
        variants: Maps each variant's name to its `Settings`. The first is the baseline.
        out: The folder to write. It gets a run in `NAME/seed-N` for each variant and seed, and
            `comparison.json`.
        seeds: The number of seeds, counted up from the variants' `seed`. With one seed there are no
            confidence intervals.
        validation_only: Score only `val`, while settings are still being chosen.
        skip_bad_images: As for `require_trainable`.

    Returns:
        A dict with the keys that `docs/commands.md` lists under `compare`.
    """
    _require_variants(variants, seeds)
    first_seed = next(iter(variants.values())).seed
    numbers = list(range(first_seed, first_seed + seeds))
    firsts = [RunFolder(Path(out, name, f"seed-{first_seed}")) for name in variants]
    table = _rows_as_begun(table, firsts[0])
    variants = {name: as_comparison_began(one, table, firsts) for name, one in variants.items()}

    def resolve(name: str, seed: int) -> RunSpec:
        folder, settings = Path(out, name, f"seed-{seed}"), replace(variants[name], seed=seed)
        if not RunFolder(folder).has_progress:
            require_comparable(settings, firsts)
        parts = Parts(is_watched=True)
        return RunSpec.resolve(
            folder, table, settings, True, parts=parts, skip_bad_images=skip_bad_images
        )

    # Before any image is opened. A stored run's own defaults are compared below.
    _require_fair({name: with_defaults(one, table) for name, one in variants.items()})
    specs = {}
    for name, settings in variants.items():
        _log.info(f"Checking {name}")
        with _naming(name):
            specs[name] = resolve(name, settings.seed)
    _require_fair({name: spec.settings for name, spec in specs.items()})
    for name, spec in list(specs.items())[1:]:  # The first is built before any other trains.
        with _naming(name):
            _try_building(spec)

    scores: dict[str, list[dict[str, float]]] = {name: [] for name in variants}
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    untrained, metric = dict.fromkeys(variants, 0), task_of(table).metric
    for seed in numbers:
        for name in variants:
            _log.info(f"{name}, seed {seed}")
            launch(spec := specs.pop(name) if seed == first_seed else resolve(name, seed))
            folder = spec.folder
            scores[name].append(_scores(folder, validation_only))
            seconds[name].append(sum(epoch["seconds"] for epoch in folder.read_history()))
            untrained[name] += folder.kept_epoch(metric) == 0
            free_memory()

    baseline = next(iter(variants))
    result = {
        "metric": metric,
        "baseline": baseline,
        "seeds": numbers,
        "seconds": {name: mean(times) for name, times in seconds.items()},
        "kept_epoch_0": untrained,
        "splits": against_the_first(scores),
    }
    write_json(Path(out, "comparison.json"), result)
    return result


@contextmanager
def _naming(variant: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"the variant {variant!r} can't be trained: {error}") from error


def _rows_as_begun(table: Table, first: RunFolder) -> Table:
    """All runs train on the first one's rows, even if the table is by now read differently."""
    if not first.has_progress or (begun := first.read_manifest()).table_rules == TABLE_RULES:
        return table
    stored = read_rows(first.rows).found_in(table, source_of(begun.settings))
    if table.concepts:
        return stored
    # Each variant takes its own from the questions.
    return replace(stored, records=tuple(replace(row, concepts=()) for row in stored.records))


def _require_variants(variants: Mapping[str, Settings], seeds: int) -> None:
    if seeds < 1 or len(variants) < 2:
        raise InputError("a comparison needs two variants or more, and a seed or more")
    for name in variants:
        if not re.fullmatch(r"\w[\w+.-]*", name) or name.startswith("comparison."):
            raise InputError(f"a variant's name is also a folder's; {name!r} won't do")
    for setting in names_with(compare="never"):
        if any(getattr(one, setting) for one in variants.values()):
            raise InputError(f"a comparison takes no {setting}")


def _require_fair(variants: Mapping[str, Settings]) -> None:
    # These decide which rows each update sees, and how many updates there are.
    for setting in names_with(compare="equal"):
        values = {name: getattr(one, setting) for name, one in variants.items()}
        if len(set(values.values())) > 1:
            raise InputError(f"the variants must share their {setting}; got {values}")
    # Left to the defaults, a question model's backbone trains only where it has an auxiliary loss.
    unset = [one for one in variants.values() if "trainable_blocks" not in one.given]
    if len({(one.backbone, one.trainable_blocks) for one in unset}) > len(
        {one.backbone for one in unset}
    ):
        raise InputError("only some variants would train the backbone; give trainable_blocks")


def _try_building(spec: RunSpec) -> None:
    """Some faults show only as the model is built."""
    from relvit_keras.training.experiment import Experiment

    with Experiment.from_spec(spec) as experiment:
        if not spec.begun:
            experiment.build_model()
    free_memory()


def _scores(folder: RunFolder, validation_only: bool) -> dict[str, float]:
    if not validation_only:
        is_known = folder.has_final_scores
        results = read_json(folder.metrics) if is_known else load_run(folder.path).record_metrics()
        return headlines(results)
    run = Run(folder.path)
    split = run.rows.val_split or VAL
    if folder.has_final_scores:
        return headlines({split: read_json(folder.metrics)[split]})
    return headlines({split: score_split(run, run.rows, split)})


def last_epochs_scores(folder: RunFolder) -> dict[str, float]:
    """Of a finished run, whichever epoch it kept."""
    run = Run(folder.path)
    if folder.kept_epoch(run.task.metric) == folder.read_history()[-1]["epoch"]:
        return _scores(folder, validation_only=False)
    restore_part(folder.checkpoint, run.model)
    scores = headlines(evaluate(run, None))
    free_memory()
    return scores


def against_the_first(scores: Mapping[str, list[dict[str, float]]]) -> dict[str, Any]:
    """From each variant's runs' scores to each split's means and paired differences."""
    baseline = next(iter(scores))

    def of_split(split: str) -> dict[str, dict[str, Any]]:
        own = {name: [run[split] for run in runs] for name, runs in scores.items()}
        return {
            name: spread(values)
            | ({} if name == baseline else paired_difference(values, own[baseline]))
            for name, values in own.items()
        }

    return {split: of_split(split) for split in scores[baseline][0]}


def free_memory() -> None:
    import keras

    keras.backend.clear_session()

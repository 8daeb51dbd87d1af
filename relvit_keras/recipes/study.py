"""What a study's script needs: its flags, equal tuning, the comparison and three measurements."""

import argparse
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from tabulate import tabulate

from relvit_keras import report, training
from relvit_keras.data.tables.reading import load_table
from relvit_keras.data.tables.records import Table
from relvit_keras.errors import InputError
from relvit_keras.files import read_json, write_json
from relvit_keras.metrics.paired import headlines, paired_difference, spread
from relvit_keras.recipes.flags import behave_as_a_command
from relvit_keras.runs.folder import RunFolder
from relvit_keras.runs.run import load_run
from relvit_keras.settings import Settings
from relvit_keras.training.comparison import against_the_first, free_memory, last_epochs_scores
from relvit_keras.training.train import train

_log = logging.getLogger(__name__)
_OUT = "The folder for the results, which go to its tuning/ or test/. (default: %(default)s)"


class Study:
    """The command line, tuning and result tables of a script that compares variants.

    Args:
        name: Its results go to `runs/NAME`, unless `--out` says otherwise.
        seeds: The default of `--seeds`.
        table: Describes the table that the study takes as its argument, if it draws none.
        first_seed: The default of `--first-seed`, for a study that loops over the seeds itself.
        parts: The choices of `--part`, if the study has several. Each gets a folder of its own.

    Attributes:
        flags: `out`, `seeds`, `tune`, and any `table`, `first_seed` and `part`.
    """

    def __init__(
        self,
        name: str,
        seeds: int,
        table: str = "",
        first_seed: int | None = None,
        parts: Sequence[str] = (),
    ) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        summary = "Compare variants over several seeds. Run it again to continue where it stopped."
        parser = argparse.ArgumentParser(description=summary)
        if table:
            parser.add_argument("table", type=Path, help=table)
        parser.add_argument("--out", type=Path, default=Path("runs", name), help=_OUT)
        parser.add_argument(
            "--seeds",
            type=int,
            default=seeds,
            help="Train each variant with this many seeds. (default: %(default)s)",
        )
        if first_seed is not None:
            parser.add_argument(
                "--first-seed",
                type=int,
                default=first_seed,
                help="Count the seeds up from this one. (default: %(default)s)",
            )
        if parts:
            summary = "The part of the study to run. (default: %(default)s)"
            parser.add_argument("--part", choices=parts, default=parts[0], help=summary)
        parser.add_argument(
            "--tune",
            action="store_true",
            help="Try the candidate settings, without scoring any test row.",
        )
        self.flags = parser.parse_args()
        if self.flags.seeds < 1:
            parser.error("--seeds must be 1 or more")
        self.flags.out /= Path(
            self.flags.part if parts else "", "tuning" if self.flags.tune else "test"
        )
        behave_as_a_command()

    def drawn(self, draw: Callable[[Path], Path]) -> Table:
        """Return the table that `draw` writes. It is drawn once, and kept in `scenes/`."""
        scenes, partial = self.flags.out / "scenes", self.flags.out / "scenes.partial"
        if not scenes.exists():
            shutil.rmtree(partial, ignore_errors=True)
            draw(partial).parent.rename(scenes)  # So that they get there only whole.
        return load_table(scenes / "table.csv")

    def tune(self, table: Table, variants: Mapping[str, Settings], rates: Sequence[float]) -> None:
        """Try the same learning rates with every variant.

        `table` must share no row with the final test.
        """
        trials = {
            f"{name}-{rate}": replace(settings, learning_rate=rate)
            for name, settings in variants.items()
            for rate in rates
        }
        self.compare(table, trials)

    def compare(self, table: Table, variants: Mapping[str, Settings]) -> None:
        """Train them with `training.compare`, and print their scores and measurements.

        The scores are of each run's best epoch, and then of its last: where the runs keep the
        probe that they all start from, only the second can tell the variants apart.
        """
        out = self.flags.out
        result = training.compare(table, variants, out, self.flags.seeds)
        report.plot_comparison(result).savefig(out / "comparison.png", dpi=150)
        _print_scores("best epoch", result["splits"])
        runs = {name: [out / name / f"seed-{n}" for n in result["seeds"]] for name in variants}
        last = {name: [last_epochs_scores(RunFolder(x)) for x in runs[name]] for name in runs}
        _print_scores("last epoch", against_the_first(last))
        measured = [
            {"": name, "s a run": round(result["seconds"][name])} | _measure(runs[name])
            for name in variants
        ]
        print(tabulate(measured, "keys", "github", floatfmt=".2f"))

    def once(
        self, name: str, seed: int, plan: Mapping[str, Any], train: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Call `train` unless its result is stored, for a study that calls `fit` itself.

        It returns what `train` returns, with the `"seconds"` that it took. The result is stored in
        `results/NAME/seed-N.json`, and read from there the next time.

        Args:
            name: The variant's name.
            seed: The run's seed.
            plan: The run's settings. A result that was kept under other settings is refused.
            train: Trains one run. It and `plan` may hold only what JSON can.
        """
        path = self.flags.out / "results" / name / f"seed-{seed}.json"
        if not path.exists():
            _log.info(f"{name}, seed {seed}")
            path.parent.mkdir(parents=True, exist_ok=True)
            start = time.perf_counter()
            result = train() | {"seconds": time.perf_counter() - start}
            write_json(path, {"plan": plan, "result": result})
        kept = read_json(path)
        if kept.get("plan") != json.loads(json.dumps(plan)):
            raise InputError(f"{path} is of other settings, {kept.get('plan')}. Give a new --out")
        return dict(kept["result"])

    def scored(self, name: str, seed: int, table: Table, settings: Settings) -> dict[str, Any]:
        """`once`, for a run of `rk.train`. Only its scores are kept, and not its folder."""

        def run() -> dict[str, Any]:
            with TemporaryDirectory() as folder:
                written = train(table, folder, replace(settings, seed=seed)).folder
                scores, history = read_json(written.metrics), written.read_history()
            free_memory()
            return {"scores": headlines(scores), "counts": {}, "last epoch": history[-1]}

        rows = {split: len(table.rows(split)) for split in table.splits}
        return self.once(name, seed, settings.given | {"rows": rows}, run)

    def print_results(
        self,
        results: Mapping[str, Sequence[Mapping[str, Any]]],
        contrasts: Sequence[tuple[str, str]] = (),
        measures: Sequence[str] = (),
        costs: Sequence[str] = (),
    ) -> None:
        """Print mean scores, paired differences with 95% intervals, and each run's counts.

        Args:
            results: Each variant's, from `once`, in the order of the seeds. Each holds `"scores"`
                by split, and `"counts"` by name, where None is a count that was never reached.
            contrasts: Pairs of a variant and its baseline.
            measures: The scores to contrast, if they were planned; by default, all. The first
                contrast on the first measure is then the main one. The other intervals are
                widened by Bonferroni's correction, so that they hold together at 95%.
            costs: The scores of which less is better.
        """
        scores = {name: _by_key(runs, "scores") for name, runs in results.items()}
        means = [
            {"score": name} | {split: _cell(spread(values)) for split, values in own.items()}
            for name, own in scores.items()
        ]
        secondary = [(*pair, measure) for pair in contrasts for measure in measures][1:]

        def difference(name: str, baseline: str, measure: str) -> str:
            family = len(secondary) if (name, baseline, measure) in secondary else 1
            own, other = scores[name][measure], scores[baseline][measure]
            found = paired_difference(own, other, 1 - 0.05 / family)
            if measure in costs:
                found["verdict"] = paired_difference(other, own, 1 - 0.05 / family)["verdict"]
            return _difference(found)

        differences = [
            {"difference": f"{name} - {baseline}"}
            | {key: difference(name, baseline, key) for key in measures or scores[name]}
            for name, baseline in contrasts
        ]
        counts = [
            {"each seed": name}
            | {
                key: ", ".join("never" if count is None else str(count) for count in values)
                for key, values in _by_key(runs, "counts").items()
            }
            | {"s a run": round(mean(run["seconds"] for run in runs))}
            for name, runs in results.items()
        ]
        for rows in filter(None, (means, differences, counts)):
            _print_table(rows)


def _by_key(runs: Sequence[Mapping[str, Any]], part: str) -> dict[str, list[Any]]:
    return {key: [run[part][key] for run in runs] for key in runs[0][part]}


def _print_scores(title: str, splits: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [
        {title: name} | {split: _cell(found[name]) for split, found in splits.items()}
        for name in next(iter(splits.values()))
    ]
    _print_table(rows)


def _print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    print(tabulate(rows, "keys", "github", disable_numparse=True), end="\n\n", flush=True)


def _cell(found: Mapping[str, Any]) -> str:
    text = f"{found['mean']:.1f}" + (f" ± {found['sd']:.1f}" if found["sd"] is not None else "")
    return f"{text}, {_difference(found)}" if found.get("interval") else text


def _difference(found: Mapping[str, Any]) -> str:
    interval = " ({:+.1f} to {:+.1f})".format(*found["interval"]) if found["interval"] else ""
    return f"{found['difference']:+.1f}{interval}: {found['verdict']}"


def _measure(folders: Sequence[Path]) -> dict[str, float]:
    runs = [report.measure(load_run(folder)) for folder in folders]
    return {key: mean(run[key] for run in runs) for key in runs[0]}

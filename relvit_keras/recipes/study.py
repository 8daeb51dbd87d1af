"""What a study's script needs: its flags, equal tuning, the comparison and three measurements."""

import argparse
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from tabulate import tabulate

from relvit_keras import report, training
from relvit_keras.data.tables.reading import load_table
from relvit_keras.data.tables.records import Table
from relvit_keras.recipes.flags import behave_as_a_command
from relvit_keras.runs.folder import RunFolder
from relvit_keras.runs.run import load_run
from relvit_keras.settings import Settings
from relvit_keras.training.comparison import against_the_first, last_epochs_scores

_OUT = "gets tuning/ or test/; default: %(default)s"


class Study:
    """Reads the command line of a script that compares variants, and prints as `relvit` does.

    Args:
        name: Its results go to `runs/NAME`, unless `--out` says otherwise.
        seeds: The default of `--seeds`.
        table: Describes the table that the study takes as its argument, if it draws none.

    Attributes:
        flags: `out`, `seeds`, `tune`, and any `table`.
    """

    def __init__(self, name: str, seeds: int, table: str = "") -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        summary = "A study. Run it again to go on where it stopped."
        parser = argparse.ArgumentParser(description=summary)
        if table:
            parser.add_argument("table", type=Path, help=table)
        parser.add_argument("--out", type=Path, default=Path("runs", name), help=_OUT)
        parser.add_argument("--seeds", type=int, default=seeds, help="default: %(default)s")
        parser.add_argument("--tune", action="store_true", help="try settings, on no test row")
        self.flags = parser.parse_args()
        self.flags.out /= "tuning" if self.flags.tune else "test"
        behave_as_a_command()

    def drawn(self, draw: Callable[[Path], Path]) -> Table:
        """The table that `draw` writes into a folder. It is kept in `scenes/`, and drawn once."""
        scenes, partial = self.flags.out / "scenes", self.flags.out / "scenes.partial"
        if not scenes.exists():
            shutil.rmtree(partial, ignore_errors=True)
            draw(partial).parent.rename(scenes)  # So that they get there only whole.
        return load_table(scenes / "table.csv")

    def tune(self, table: Table, variants: Mapping[str, Settings], rates: Sequence[float]) -> None:
        """Every variant tries the same rates. `table` must share no row with the final test."""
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


def _print_scores(title: str, splits: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [
        {title: name} | {split: _cell(found[name]) for split, found in splits.items()}
        for name in next(iter(splits.values()))
    ]
    print(tabulate(rows, "keys", "github", disable_numparse=True), end="\n\n", flush=True)


def _cell(found: Mapping[str, Any]) -> str:
    text = f"{found['mean']:.1f}" + (f" ± {found['sd']:.1f}" if found["sd"] is not None else "")
    if found.get("interval"):
        low, high = found["interval"]
        text += f", {found['difference']:+.1f} ({low:+.1f} to {high:+.1f}): {found['verdict']}"
    return text


def _measure(folders: Sequence[Path]) -> dict[str, float]:
    runs = [report.measure(load_run(folder)) for folder in folders]
    return {key: mean(run[key] for run in runs) for key in runs[0]}

"""One function for each command but those of `predict.py`. Each imports only what it needs."""

import itertools
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from relvit_keras.cli import spreadsheet, text
from relvit_keras.cli.arguments import reading_options
from relvit_keras.cli.text import Outcome
from relvit_keras.data.tables.records import TEST
from relvit_keras.data.tables.sheets import Hints
from relvit_keras.datasets.scorer import SCORERS, scorer_of
from relvit_keras.declaration import flag_of
from relvit_keras.errors import InputError, counted, require_positive
from relvit_keras.files import read_json
from relvit_keras.runs.folder import RunFolder, name_of
from relvit_keras.settings import from_flags
from relvit_keras.tasks.tables import task_of


def demo(arguments: Namespace) -> Outcome:
    from relvit_keras.cli.demo import DEMOS
    from relvit_keras.data.tables.reading import load_table
    from relvit_keras.report.page import write_report
    from relvit_keras.training.train import train

    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    out = arguments.out or next(path for name in names if not (path := Path("runs", name)).exists())
    RunFolder(out).require_free()
    results, texts = [], []
    for subfolder, title, prepare in DEMOS:
        path, settings = prepare(folder := out / subfolder, arguments.quick)
        table = load_table(path)
        run = train(table, folder, settings)
        results.append(_without_classes(run.stored_scores()))
        examples = table.rows(TEST)[:44:11]
        questions = table.questions(TEST)[:44:11] or None
        guesses = run.predict([row.image for row in examples], questions, top=1)
        texts.append(text.demo(title, folder, results[-1], examples, guesses, write_report(run)))
    return Outcome(results[0] | {"questions": results[1]}, "\n\n\n".join(texts))


def check(arguments: Namespace) -> Outcome:
    from relvit_keras.training.check import check_table

    report = check_table(arguments.table, from_flags(vars(arguments)), **reading_options(arguments))
    return Outcome(report, text.check(report), failed=bool(report["problems"]))


def train(arguments: Namespace) -> Outcome:
    from relvit_keras.runs import familiar
    from relvit_keras.runs.run import load_run
    from relvit_keras.runs.tables import read_training_table
    from relvit_keras.training.spec import Parts, RunSpec
    from relvit_keras.training.train import launch

    settings = from_flags(vars(arguments))
    out = arguments.out or Path("runs", Path(arguments.table).resolve().stem)
    resumed = out if arguments.resume else None
    table = read_training_table(arguments.table, reading_options(arguments), settings.seed, resumed)
    options = {"parts": Parts(), "skip_bad_images": arguments.skip_bad_images}
    if not launch(RunSpec.resolve(out, table, settings, arguments.resume, **options)):
        return Outcome({}, "The first host scores the run.")
    run = load_run(out)
    results = _without_classes(run.record_metrics())
    history = run.folder.read_history()
    if run.settings.folds:
        remark = text.regression(history[0], run.settings, results)
    else:
        remark = text.start(history, run.settings)
    parts = text.scores(results), remark, familiar.remark(run), f"The run is in {out}"
    return Outcome(results, "\n\n".join(filter(None, parts)))


def evaluate(arguments: Namespace) -> Outcome:
    from relvit_keras.runs.run import load_run

    results = load_run(arguments.run).evaluate(arguments.table, **reading_options(arguments))
    if not arguments.per_class:
        results = _without_classes(results)
    return Outcome(results, text.scores(results))


def calibrate(arguments: Namespace) -> Outcome:
    from relvit_keras.runs.run import load_run

    run = load_run(arguments.run)
    report = run.calibrate(
        arguments.table,
        recall=arguments.recall,
        precision=arguments.precision,
        unseen_bias=arguments.unseen_bias,
        **reading_options(arguments),
    )
    return Outcome(report, text.thresholds(report))


def report(arguments: Namespace) -> Outcome:
    from relvit_keras.runs.run import load_run

    run, reading = load_run(arguments.run), reading_options(arguments)
    run = run.on_table(arguments.table, reading) if arguments.table else run

    from relvit_keras.report.page import write_report  # It loads the backend.

    path = write_report(run, arguments.out)
    return Outcome({"path": str(path)}, f"The report is {path}")


def audit(arguments: Namespace) -> Outcome:
    from relvit_keras.runs.run import load_run

    if arguments.csv:
        spreadsheet.require_replaceable(arguments.csv, "audit")
    entries = load_run(arguments.run).audit()
    if not arguments.csv:
        return Outcome(entries, text.audit(entries))
    spreadsheet.write_audit(arguments.csv, entries)
    return Outcome(entries, f"Wrote {counted(len(entries), 'row')} to {arguments.csv}")


def split(arguments: Namespace) -> Outcome:
    from relvit_keras.data.tables.reading import read_table, write_table
    from relvit_keras.tasks.tables import systematic_split

    whole = read_table(arguments.table, Hints(**reading_options(arguments)))
    for note in whole.notes:
        warnings.warn(f"{whole.source}: {note}", stacklevel=1)
    seed = from_flags(vars(arguments)).seed
    table = systematic_split(
        whole, arguments.share, pairs=arguments.pairs, val_pairs=arguments.val_pairs, seed=seed
    )
    write_table(table, arguments.out)
    result: dict[str, Any] = {
        "splits": {name: len(table.rows(name)) for name in table.splits},
        "left_out": len(whole) - len(table),
    }
    unseen, rule = task_of(table).describe_unseen(table)
    return Outcome(result | unseen, text.split(arguments.out, result, rule))


def compare(arguments: Namespace) -> Outcome:
    from relvit_keras.report.plots import plot_comparison
    from relvit_keras.runs.tables import read_training_table
    from relvit_keras.training.comparison import compare

    shared = from_flags(vars(arguments))
    variants = {
        name: from_flags(vars(arguments) | vars(flags)) for name, flags in arguments.variant
    }
    if len(variants) < len(arguments.variant):
        raise InputError("give each variant a name of its own")
    first = Path(arguments.out, next(iter(variants)), f"seed-{shared.seed}")
    table = read_training_table(arguments.table, reading_options(arguments), shared.seed, first)
    options = {n: getattr(arguments, n) for n in ("seeds", "validation_only", "skip_bad_images")}
    result = compare(table, variants, arguments.out, **options)
    plot_comparison(result).savefig(plot := arguments.out / "comparison.png", dpi=150)
    return Outcome(result, f"{text.comparison(result)}\n\nThe plot is {plot}")


def pack(arguments: Namespace) -> Outcome:
    from relvit_keras.runs.run import load_run

    path = load_run(arguments.run).pack(arguments.out)
    return Outcome({"path": str(path)}, f"The packed run is in {path}")


def export(arguments: Namespace) -> Outcome:
    from relvit_keras.runs.origin import require_successor
    from relvit_keras.runs.run import load_run
    from relvit_keras.serving.protocol import FORMATS, SAVEDMODEL
    from relvit_keras.serving.versions import require_model_folder

    format, name = arguments.format, name_of(arguments.run)
    usual = (
        Path("savedmodels", name) if format == SAVEDMODEL else Path("exports", f"{name}-{format}")
    )
    folder = arguments.to or usual
    require_positive(top=arguments.top)  # The checks come before the backend loads.
    require_model_folder(folder, format)
    run = load_run(arguments.run)
    if not arguments.to:
        require_successor(run, folder, format)
    options = {x: getattr(arguments, x) for x in ("top", "labels", "move_labels", "quantize")}
    path = run.export(folder, format=format, **options)
    name = folder.resolve().name
    result = {"path": str(path), "name": name, "version": int(path.name)}
    lines = [f"Version {path.name} of {name} is in {path}"]
    card = read_json(path / FORMATS[format].card)
    if found := card.get("quantization"):
        result["quantization"] = found
        lines.append(
            f"On {found['rows']:,} of the run's rows, its {run.task.metric_title} is "
            f"{found['score']:.1f}, and {found['float32_score']:.1f} in float32."
        )
    if ask := card.get("ask"):
        result["agreement"] = ask["agreement"]
        lines.append(text.agreement(ask["agreement"]))
    return Outcome(result, "\n".join(lines))


def verify(arguments: Namespace) -> Outcome:
    from relvit_keras.runs.run import load_run
    from relvit_keras.runs.verification import verify_server
    from relvit_keras.serving.client import Client

    run = load_run(arguments.run)
    with Client(arguments.url, arguments.name or name_of(arguments.run)) as client:
        report = verify_server(run, client, arguments.images, arguments.question)
    return Outcome(report, text.verification(report), failed=bool(report["problems"]))


def score(arguments: Namespace) -> Outcome:
    name, scorer = arguments.benchmark, scorer_of(arguments.benchmark)
    for other in SCORERS:
        for option in scorer_of(other).flags.keys() - scorer.flags.keys():
            if getattr(arguments, option) is not None:
                raise InputError(f"{flag_of(option)} is for {other}; not for {name}")
    options = {option: getattr(arguments, option) for option in scorer.flags}
    title = name + scorer.remark(arguments.annotations, **options)
    files = arguments.annotations, arguments.predictions
    result = scorer.score(*files, details=arguments.details, **options)
    return Outcome(result, text.benchmark_scores(title, result))


def _without_classes(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {
        split: {name: value for name, value in scores.items() if not name.startswith("per_class")}
        for split, scores in results.items()
    }

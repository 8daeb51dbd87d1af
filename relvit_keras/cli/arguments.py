"""The commands and their flags."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relvit_keras import choices
from relvit_keras._version import __version__
from relvit_keras.datasets.scorers import SCORERS, scorer_of
from relvit_keras.declaration import add_flag, flag_of
from relvit_keras.errors import InputError
from relvit_keras.serving.exporting.formats import FORMATS, SAVEDMODEL
from relvit_keras.settings import DECLARED, FIELDS, names_with

_FLAGS = [name for name, declared in DECLARED.items() if declared.help]
_COMPARED = [name for name in _FLAGS if name not in names_with(compare="never")]
_OPEN_A_MODEL = ("train", "evaluate", "calibrate", "predict", "embed", "report", "export", "verify")
_READ_A_TABLE = ("check", "train", "evaluate", "calibrate", "predict", "report", "split", "compare")
# By the argument of `load_table`: the flag's placeholder and help.
_READING = {
    "image_column": ("NAME", "the column that holds each image's path"),
    "label_column": ("NAME", "the column that holds the labels, or a question's answers"),
    "split_column": ("NAME", "the column that says train, val or test"),
    "label_separator": ("TEXT", "what stands between two labels in a cell (default: |)"),
    "images": ("FOLDER", "the folder that the table's paths start from (default: the table's)"),
}


def parse_arguments(argv: Sequence[str]) -> Namespace:
    parser = ArgumentParser("relvit", description="Train and use visual reasoning models.")
    parser.add_argument("--version", action="version", version=f"relvit-keras {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous, and break a script.
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument(
            "--backend", choices=choices.BACKENDS, help="default: $KERAS_BACKEND, else tensorflow"
        )
        if name in _OPEN_A_MODEL:
            sub.add_argument(
                "--import",
                dest="modules",
                action="append",
                metavar="MODULE",
                help="import this module or .py file, which defines your own model's classes",
            )
        if name in _READ_A_TABLE:
            group = sub.add_argument_group("reading the table")
            for option, (placeholder, summary) in _READING.items():
                group.add_argument(
                    flag_of(option), dest=f"table_{option}", metavar=placeholder, help=summary
                )
        return sub

    table_help = "a CSV, TSV or JSON file of labels, or a folder of images"

    demo = command("demo", "Draw scenes, train both methods and score them. No download.")
    demo.add_argument("--out", type=Path, metavar="RUN", help="default: a new folder in runs/")
    demo.add_argument("--quick", action="store_true", help="a shorter run")

    check = command("check", "Count a table's classes and find its problems.")
    check.add_argument("table", metavar="TABLE", help=table_help)
    _add_settings(check, "model", "backbone", "image_size", "max_words", "parser", "seed")
    _add_settings(check, "aux", "queue_size", "dictionary_dtype")
    _add_settings(check, "trainable_blocks", "epochs", "batch_size", "stored_views")

    train = command("train", "Train on a table, into a run folder.")
    train.add_argument("table", metavar="TABLE", help=table_help)
    train.add_argument("--out", type=Path, metavar="RUN", required=True, help="a new folder")
    train.add_argument(
        "--resume", action="store_true", help="continue the run in RUN; repeat its other flags"
    )
    skip_help = "leave out and list images that are missing, broken, or in two splits"
    train.add_argument("--skip-bad-images", action="store_true", help=skip_help)
    _add_settings(train, *_FLAGS)

    evaluate = command("evaluate", "Score a run on its held-out rows, or on another table.")
    evaluate.add_argument("run", metavar="RUN")
    evaluate.add_argument("table", metavar="TABLE", nargs="?", help=table_help)
    evaluate.add_argument("--per-class", action="store_true", help="score each class or answer too")

    calibrate = command("calibrate", "Choose each label's threshold, by default for the best F1.")
    calibrate.add_argument("run", metavar="RUN")
    calibrate.add_argument(
        "table", metavar="TABLE", nargs="?", help="the run's table in a new place, or another table"
    )
    for name in ("recall", "precision"):
        calibrate.add_argument(
            f"--{name}", type=float, metavar="X", help=f"reach this {name}, such as 0.9"
        )
    calibrate.add_argument(
        "--unseen-bias",
        action="store_true",
        help="first fit a bias for the labels that training never saw, on val rows that have some",
    )

    predict = command("predict", "Give the best labels for images, or answers to a question.")
    predict.add_argument("run", metavar="RUN")
    images_help = "an image, or a folder to search for images"
    predict.add_argument("images", metavar="IMAGE", nargs="*", help=images_help)
    predict.add_argument("--question", metavar="TEXT", help="ask this about each image")
    predict.add_argument("--table", help="predict for each row of this, instead")
    predict.add_argument("--top", type=int, default=5, metavar="K", help="default: 5")
    _add_labels(predict)
    predict.add_argument("--csv", type=Path, metavar="FILE", help="write the results to this file")

    embed = command("embed", "Write each image's features, such as for a similarity search.")
    embed.add_argument("run", metavar="RUN")
    embed.add_argument("images", metavar="IMAGE", nargs="+", help=images_help)
    embed.add_argument("--out", type=Path, metavar="FILE", required=True, help="a .npy file")
    for sub in (predict, embed):
        sub.add_argument(
            "--skip-bad-images", action="store_true", help="pass over and list unreadable images"
        )

    report = command("report", "Write a page that shows what a run learned.")
    report.add_argument("run", metavar="RUN")
    report.add_argument(
        "table", metavar="TABLE", nargs="?", help="the run's table, if its images have moved"
    )
    report.add_argument("--out", type=Path, metavar="FILE", help="default: RUN/report.html")

    split = command("split", "Keep some pairs, or the longest questions, out of training.")
    split.add_argument("table", metavar="TABLE", help=table_help)
    split.add_argument("--out", type=Path, metavar="FILE", required=True, help="a new .jsonl")
    split.add_argument(
        "--share", type=float, default=0.25, metavar="X", help="how many (default: 0.25)"
    )
    split.add_argument(
        "--pairs",
        type=_names,
        metavar="LIST",
        help="just these, with | between",
    )
    split.add_argument(
        "--val-pairs",
        type=float,
        default=0.0,
        metavar="X",
        help="hold out this further share of the pairs, for validation (default: none)",
    )
    _add_settings(split, "seed")

    compare = command("compare", "Train variants over several seeds, and test their differences.")
    compare.add_argument("table", metavar="TABLE", help=table_help)
    compare.add_argument(
        "--out", type=Path, metavar="FOLDER", required=True, help="give it again to go on"
    )
    compare.add_argument(
        "--variant",
        type=_variant,
        action="append",
        required=True,
        metavar="NAME=FLAGS",
        help="such as 'plain=--aux none'; give two or more, the baseline first",
    )
    compare.add_argument("--seeds", type=int, default=5, metavar="N", help="default: 5")
    compare.add_argument("--validation-only", action="store_true", help="score no test row")
    compare.add_argument("--skip-bad-images", action="store_true", help=skip_help)
    compare.add_argument("--resume", action="store_true", help="it does so unasked")
    _add_settings(compare, *_COMPARED)

    export = command("export", "Write a run as the next version of a TF Serving model.")
    export.add_argument("run", metavar="RUN")
    export.add_argument(
        "--to", type=Path, metavar="FOLDER", help="default: savedmodels/ and the run's name"
    )
    export.add_argument(
        "--top", type=int, default=5, metavar="K", help="labels in a reply (default: 5)"
    )
    export.add_argument(
        "--format",
        choices=FORMATS,
        default=SAVEDMODEL,
        help="savedmodel, the default, is for TF Serving. onnx and litert write one file that "
        "takes pixels, by default under exports/",
    )
    _add_labels(export)

    verify = command("verify", "Check that a running server replies as a run predicts.")
    verify.add_argument("run", metavar="RUN")
    verify.add_argument("url", metavar="URL", help="http://HOST:8501 or grpc://HOST:8500")
    verify.add_argument("images", metavar="IMAGE", nargs="*", help="default: held-out rows")
    verify.add_argument("--question", metavar="TEXT", help="ask this about each image")
    verify.add_argument("--name", help="the model's name on the server (default: the run's)")

    score = command("score", "Score a file of predictions as its benchmark does.")
    score.add_argument("benchmark", choices=SCORERS, help="vqa scores VQA-CP too")
    score.add_argument(
        "--annotations", metavar="FILE", required=True, help="the benchmark's own; may be gzipped"
    )
    score.add_argument(
        "--predictions", metavar="FILE", required=True, help="its server's JSON, or HICO's .npy"
    )
    for name in SCORERS:
        for option, how in scorer_of(name).flags.items():
            score.add_argument(flag_of(option), **how)
    score.add_argument(
        "--details",
        action="store_true",
        help="add HICO's non-rare, seen and known-object scores, or the finer breakdowns",
    )

    if not argv or argv[0] not in subparsers.choices:
        return parser.parse_args(argv)  # Prints the help, the version or the usage, and exits.
    # Only a parser with no subcommands lets flags stand between its positional arguments.
    return subparsers.choices[argv[0]].parse_intermixed_args(argv[1:], Namespace(command=argv[0]))


def reading_options(arguments: Namespace) -> dict[str, Any]:
    """The flags that say how to read the table, as arguments of `load_table`."""
    given = {name: getattr(arguments, f"table_{name}") for name in _READING}
    options = {name: value for name, value in given.items() if value is not None}
    if options and not arguments.table:
        raise InputError(f"{flag_of(next(iter(options)))} is for reading a table; none is given")
    return options


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split("|")]


def _add_labels(parser: ArgumentParser) -> None:
    summary = (
        "score exactly these labels, with | between: new pairs too, or with the text head any words"
    )
    parser.add_argument("--labels", type=_names, metavar="LIST", help=summary)


def _variant(text: str) -> tuple[str, Namespace]:
    name, _, flags = text.partition("=")
    parser = ArgumentParser(f"relvit compare --variant {name}", allow_abbrev=False, add_help=False)
    _add_settings(parser, *_COMPARED)
    return name, parser.parse_args(shlex.split(flags))


def _add_settings(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        # Absent unless given, so that `--init-from` can tell a default from a choice.
        add_flag(parser, FIELDS[name])

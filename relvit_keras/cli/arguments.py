"""The commands and their flags."""

import shlex
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relvit_keras import choices
from relvit_keras._version import __version__
from relvit_keras.cli import guide
from relvit_keras.data.tables.sheets import UNCERTAIN, UNLABELLED
from relvit_keras.datasets.scorer import SCORERS, scorer_of
from relvit_keras.declaration import add_flag, flag_of
from relvit_keras.errors import InputError
from relvit_keras.serving.protocol import FORMATS, QUANTIZATIONS, SAVEDMODEL
from relvit_keras.settings import DECLARED, FIELDS, names_with

_FLAGS = [name for name, declared in DECLARED.items() if declared.help]
_COMPARED = [name for name in _FLAGS if name not in names_with(compare="never")]
_OPEN_A_MODEL = (
    "train", "evaluate", "calibrate", "predict", "embed", "report", "audit", "pack", "export",
    "verify",
)  # fmt: skip
_READ_A_TABLE = ("check", "train", "evaluate", "calibrate", "predict", "report", "split", "compare")
# By the argument of `load_table`: the flag's placeholder, or its choices, and its help.
_READING: dict[str, tuple[str | tuple[str, ...] | None, str]] = {
    "val": ("TABLE", "A table of validation rows, or a list of the images that are."),
    "test": ("TABLE", "A table of test rows, or a list of the images that are."),
    "images": ("FOLDER", "The folder that holds the images. (default: the table's own folder)"),
    "image_column": ("NAME", "The column that holds each image's path."),
    "label_column": (
        "NAME",
        "The column that holds the labels, or a question's answers. Separate several by commas. "
        "'folder' takes each image's label from its folder.",
    ),
    "question_column": ("NAME", "The column that holds the questions, or 'none'."),
    "split_column": (
        "NAME",
        "The column that says whether a row is train, val or test, or 'none'. The images' column "
        "gives the splits by the folders in its paths.",
    ),
    "split_names": ("LIST", "What the splits' names mean, as in '0=test,1=val,*=train'."),
    "group_column": ("NAME", "The column whose rows must stay in one split, or 'none'."),
    "allow_shared_groups": (None, "Accept a group that has rows in two splits."),
    "label_separator": ("TEXT", "The separator between several labels in one cell. (default: |)"),
    "exact_labels": (None, "Keep every label as it is typed, so that Cat and cat are two."),
    "unlabelled": (UNLABELLED, "Whether a row with no label shows no class, or is left out."),
    "uncertain": (UNCERTAIN, "What -1 counts as in a class's column, beside 0 and 1."),
}
# Each heading of `train --help`, by the first setting that `Settings` declares under it.
_HEADINGS = {
    "model": "the model",
    "head": "classifying images",
    "preset": "answering questions",
    "aux": "RelViT's auxiliary losses",
    "epochs": "training",
    "framing": "images",
    "dtype": "running",
}


def parse_arguments(argv: Sequence[str]) -> Namespace:
    parser = ArgumentParser(
        "relvit",
        description=guide.OVERVIEW,
        epilog=guide.FIRST_STEPS,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"relvit-keras {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous, and break a script.
        sub = subparsers.add_parser(
            name,
            help=summary,
            allow_abbrev=False,
            formatter_class=RawDescriptionHelpFormatter,
            **guide.page_of(name, summary),
        )
        sub.add_argument(
            "--json",
            action="store_true",
            help="Print only the result, as JSON, on standard output.",
        )
        sub.add_argument(
            "--backend",
            choices=choices.BACKENDS,
            help="The Keras backend to run on. (default: $KERAS_BACKEND, or else tensorflow)",
        )
        if name in _OPEN_A_MODEL:
            sub.add_argument(
                "--import",
                dest="modules",
                action="append",
                metavar="MODULE",
                help="Import this module or .py file first. Use it if the run's model has classes "
                "of your own. You can give it more than once.",
            )
        if name in _READ_A_TABLE:
            group = sub.add_argument_group("reading the table")
            for option, (takes, summary) in _READING.items():
                how: dict[str, Any] = {"metavar" if isinstance(takes, str) else "choices": takes}
                if takes is None:
                    how = {"action": "store_true", "default": None}
                group.add_argument(flag_of(option), dest=f"table_{option}", help=summary, **how)
        return sub

    table_help = (
        "A CSV, TSV or JSON file with a row for each labelled image or question, or a data set's "
        "folder, such as one with a subfolder for each class."
    )
    run_help = "A run folder, as written by `relvit train`."
    packed_help = "A run folder, a folder from `relvit pack`, or one on the hub as hf://USER/NAME."

    demo = command("demo", "Train both methods on generated scenes, with no download.")
    demo.add_argument(
        "--out",
        type=Path,
        metavar="RUN",
        help="The folder to write. (default: a new folder in runs/)",
    )
    demo.add_argument(
        "--quick", action="store_true", help="Train on fewer scenes, for fewer epochs."
    )

    check = command("check", "Find a table's problems before you train on it.")
    check.add_argument("table", metavar="TABLE", help=table_help)
    _add_settings(check, "model", "backbone", "image_size", "max_words", "parser", "seed")
    _add_settings(check, "aux", "queue_size", "dictionary_dtype")
    _add_settings(check, "trainable_blocks", "epochs", "batch_size", "stored_views")

    train = command("train", "Train a model on a table, and write a run folder.")
    train.add_argument("table", metavar="TABLE", help=table_help)
    train.add_argument(
        "--out",
        type=Path,
        metavar="RUN",
        help="The run folder to write. It must be new or empty. (default: runs/NAME, after the "
        "table's name)",
    )
    train.add_argument(
        "--resume",
        action="store_true",
        help="Continue the run in RUN from its last checkpoint. Give the same flags as when it "
        "began.",
    )
    skip_help = (
        "Skip and list the images that are missing, corrupt or in two splits, instead of stopping."
    )
    train.add_argument("--skip-bad-images", action="store_true", help=skip_help)
    _add_settings_under_headings(train, *_FLAGS)

    evaluate = command("evaluate", "Score a run on its held-out rows, or on another table.")
    evaluate.add_argument("run", metavar="RUN", help=packed_help)
    evaluate.add_argument("table", metavar="TABLE", nargs="?", help=table_help)
    evaluate.add_argument(
        "--per-class", action="store_true", help="Also print the score of each label or answer."
    )

    calibrate = command("calibrate", "Choose the score at which each label counts as present.")
    calibrate.add_argument("run", metavar="RUN", help=run_help)
    calibrate.add_argument(
        "table",
        metavar="TABLE",
        nargs="?",
        help="Another table to calibrate on, or the run's own if its images have moved. "
        "(default: the run's validation rows)",
    )
    for name in ("recall", "precision"):
        calibrate.add_argument(
            f"--{name}",
            type=float,
            metavar="X",
            help=f"Choose thresholds that reach this {name}, such as 0.9, instead of the best F1.",
        )
    calibrate.add_argument(
        "--unseen-bias",
        action="store_true",
        help="First fit a bias that raises the scores of labels that training never saw. The "
        "validation rows must have such labels: see `relvit split --val-pairs`.",
    )

    predict = command("predict", "Label images, or answer a question about them.")
    predict.add_argument(
        "run",
        metavar="RUN",
        help=f"{packed_help} Or the folder of an export from `relvit export --format onnx`, where "
        "a model's folder stands for its latest version.",
    )
    images_help = "An image file, or a folder, which stands for all the images under it."
    predict.add_argument("images", metavar="IMAGE", nargs="*", help=images_help)
    predict.add_argument("--question", metavar="TEXT", help="The question to ask about each image.")
    predict.add_argument("--table", help="Take the images, and any questions, from this table.")
    predict.add_argument(
        "--top",
        type=int,
        default=5,
        metavar="K",
        help="Print the K best labels or answers. (default: 5)",
    )
    _add_labels(predict)
    predict.add_argument(
        "--parser",
        metavar="NAME",
        help="For an ONNX export of a routed model, the spaCy model that parses questions. An "
        "export knows a parser's name, but not where its folder is.",
    )
    predict.add_argument(
        "--csv",
        type=Path,
        metavar="FILE",
        help="Write the results to this CSV file instead of printing them.",
    )

    embed = command("embed", "Save a feature vector for each image.")
    embed.add_argument("run", metavar="RUN", help=packed_help)
    embed.add_argument("images", metavar="IMAGE", nargs="+", help=images_help)
    embed.add_argument(
        "--out", type=Path, metavar="FILE", required=True, help="The .npy file to write."
    )
    for sub in (predict, embed):
        sub.add_argument(
            "--skip-bad-images",
            action="store_true",
            help="Skip and list the images that can't be read, instead of stopping.",
        )

    report = command("report", "Write an HTML page that shows what a run learned.")
    report.add_argument("run", metavar="RUN", help=run_help)
    report.add_argument(
        "table",
        metavar="TABLE",
        nargs="?",
        help="A labelled table to report on. (default: the run's held-out rows)",
    )
    report.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="The HTML file to write. (default: RUN/report.html)",
    )

    audit = command("audit", "List the rows whose labels are most likely wrong.")
    audit.add_argument("run", metavar="RUN", help=run_help)
    audit.add_argument(
        "--csv",
        type=Path,
        metavar="FILE",
        help="Write every finding to this CSV file, instead of printing the first ones.",
    )

    split = command("split", "Hold some label pairs, or long questions, out of training.")
    split.add_argument("table", metavar="TABLE", help=table_help)
    split.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        required=True,
        help="The new table to write, as a .jsonl file.",
    )
    split.add_argument(
        "--share",
        type=float,
        default=0.25,
        metavar="X",
        help="The fraction of the pairs, or of the questions, to hold out. (default: 0.25)",
    )
    split.add_argument(
        "--pairs",
        type=_names,
        metavar="LIST",
        help="Hold out exactly these pairs, separated by |, instead of a random fraction.",
    )
    split.add_argument(
        "--val-pairs",
        type=float,
        default=0.0,
        metavar="X",
        help="Hold out this further fraction of the pairs for the validation rows, so that you "
        "can choose settings on unseen pairs. (default: none)",
    )
    _add_settings(split, "seed")

    compare = command("compare", "Compare settings by training each with several seeds.")
    compare.add_argument("table", metavar="TABLE", help=table_help)
    compare.add_argument(
        "--out",
        type=Path,
        metavar="FOLDER",
        required=True,
        help="The folder for the runs and the result. Give the same folder again to continue.",
    )
    compare.add_argument(
        "--variant",
        type=_variant,
        action="append",
        required=True,
        metavar="NAME=FLAGS",
        help="A name and the training flags of one variant, such as 'plain=--aux none'. Give two "
        "or more. The first is the baseline.",
    )
    compare.add_argument(
        "--seeds",
        type=int,
        default=5,
        metavar="N",
        help="Train each variant with this many seeds. (default: 5)",
    )
    compare.add_argument(
        "--validation-only",
        action="store_true",
        help="Score only the validation rows. Use this while you are still choosing settings.",
    )
    compare.add_argument("--skip-bad-images", action="store_true", help=skip_help)
    compare.add_argument(
        "--resume", action="store_true", help="This has no effect, as a comparison always resumes."
    )
    _add_settings_under_headings(compare, *_COMPARED)

    pack = command("pack", "Write a run without its rows and checkpoint, to share it.")
    pack.add_argument("run", metavar="RUN", help=packed_help)
    pack.add_argument(
        "--out",
        type=Path,
        metavar="FOLDER",
        required=True,
        help="The folder to write. It must be new or empty.",
    )

    export = command("export", "Export a run's model as a SavedModel, or for ONNX or LiteRT.")
    export.add_argument("run", metavar="RUN", help=packed_help)
    export.add_argument(
        "--to",
        type=Path,
        metavar="FOLDER",
        help="The model's folder. Each export adds a numbered version to it. (default: "
        "savedmodels/NAME, where NAME is the run folder's name)",
    )
    export.add_argument(
        "--top",
        type=int,
        default=5,
        metavar="K",
        help="How many of the best labels a reply holds. (default: 5)",
    )
    export.add_argument(
        "--format",
        choices=FORMATS,
        default=SAVEDMODEL,
        help="The kind of export. savedmodel is for TF Serving. onnx and litert write one file "
        "that takes pixels, by default in exports/. (default: savedmodel)",
    )
    export.add_argument(
        "--quantize",
        choices=QUANTIZATIONS,
        help="With --format onnx, store most weights in 8 bits, which is faster on a CPU. The "
        "export is refused if that lowers its score on a sample of the run's rows.",
    )
    _add_labels(export)
    export.add_argument(
        "--move-labels",
        action="store_true",
        help="Allow the new version to move or drop a label of the last one. Programs that read "
        "scores by position must then be updated.",
    )

    verify = command("verify", "Check that a server gives the same scores as a run.")
    verify.add_argument("run", metavar="RUN", help=run_help)
    verify.add_argument(
        "url", metavar="URL", help="The server, as http://HOST:8501 or grpc://HOST:8500."
    )
    verify.add_argument(
        "images",
        metavar="IMAGE",
        nargs="*",
        help="The images to send. (default: eight of the run's held-out rows)",
    )
    verify.add_argument("--question", metavar="TEXT", help="The question to ask about each image.")
    verify.add_argument(
        "--name", help="The model's name on the server. (default: the run folder's name)"
    )

    score = command("score", "Score a file of predictions by a benchmark's own rules.")
    score.add_argument("benchmark", choices=SCORERS, help="The benchmark. Use vqa for VQA-CP too.")
    score.add_argument(
        "--annotations",
        metavar="FILE",
        required=True,
        help="The benchmark's file of annotations, which may be gzipped.",
    )
    score.add_argument(
        "--predictions",
        metavar="FILE",
        required=True,
        help="Your predictions: JSON in the format of the benchmark's evaluation server, or for "
        "HICO a .npy file of scores.",
    )
    for name in SCORERS:
        for option, how in scorer_of(name).flags.items():
            score.add_argument(flag_of(option), **how)
    score.add_argument(
        "--details",
        action="store_true",
        help="Also print finer breakdowns, such as by question type. For HICO, these are the "
        "non-rare, seen and known-object scores.",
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
        "Score exactly these labels, separated by |, as in 'ride:bike|wash:dog'. A factored head "
        "accepts new pairs of the verbs and objects that it knows, and a text head any words."
    )
    parser.add_argument("--labels", type=_names, metavar="LIST", help=summary)


def _variant(text: str) -> tuple[str, Namespace]:
    name, _, flags = text.partition("=")
    parser = ArgumentParser(f"relvit compare --variant {name}", allow_abbrev=False, add_help=False)
    _add_settings(parser, *_COMPARED)
    return name, parser.parse_args(shlex.split(flags))


def _add_settings_under_headings(parser: ArgumentParser, *names: str) -> None:
    group: Any = parser
    for name in names:
        if name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[name])
        _add_settings(group, name)


def _add_settings(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        # Absent unless given, so that `--init-from` can tell a default from a choice.
        add_flag(parser, FIELDS[name])

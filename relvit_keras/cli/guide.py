"""What `--help` says about each command, before and after its flags."""

import textwrap
from typing import Any

_WIDTH = 79

OVERVIEW = """\
Train Keras models that label images or answer questions about them, and then
score, inspect and export those models."""

FIRST_STEPS = """\
A TABLE is a CSV file with the columns image,labels or image,question,answer.
A RUN is the folder that training writes: the model, its settings and scores.

examples:
  relvit demo
  relvit check photos.csv
  relvit train photos.csv
  relvit predict runs/photos new.jpg

Use `relvit COMMAND --help` to see what a command does, and its flags."""

# The usage that argparse writes for these would fill a screen.
_USAGES = {
    "train": "relvit train TABLE [options]",
    "compare": "relvit compare TABLE --out FOLDER --variant NAME=FLAGS ... [options]",
}

# Each command's description, and then its examples.
_COMMANDS = {
    "demo": (
        "It draws small scenes, trains a classifier with RelViT and an LR-Capsule question model, "
        "and prints their scores. This takes a few minutes on a CPU.",
        "relvit demo",
        "relvit demo --quick --out runs/first-try",
    ),
    "check": (
        "It opens every image, counts the labels in each split, and estimates the memory and disk "
        "that training needs. A problem would stop `relvit train`, and a warning would not. The "
        "flags that it shares with `relvit train` mean the same, so give it the same values.",
        "relvit check photos.csv",
        "relvit check train.csv --label-column breed --images photos",
    ),
    "train": (
        "A table of labels gives a classifier, and a table of questions a question model. The "
        "command checks the table, trains, keeps the model with the best validation score, and "
        "prints its scores. With no flag, it trains on the frozen features of SigLIP 2.",
        "relvit train photos.csv",
        "relvit train photos.csv --out runs/quick --image-size 112 --epochs 5",
        "relvit train photos.csv --out runs/photos --resume",
        "relvit train questions.csv --out runs/qa --model lr-mcan",
    ),
    "evaluate": (
        "Labels are scored by mean average precision (mAP), and questions by accuracy. Each score "
        "is printed beside what a model would get by ignoring the image.",
        "relvit evaluate runs/photos --per-class",
        "relvit evaluate runs/photos more_photos.csv",
    ),
    "calibrate": (
        "Training ends by choosing the thresholds with the best F1 on the validation rows. This "
        "chooses them again, and `relvit predict` and `relvit export` then use them. Labels with "
        "few positive rows share one threshold.",
        "relvit calibrate runs/photos",
        "relvit calibrate runs/photos --recall 0.9",
    ),
    "predict": (
        "It prints the best labels or answers for each image, with scores from 0 to 1. Give either "
        "images or --table. An ONNX export runs in ONNX Runtime, and starts sooner than its run, "
        "since no Keras backend is loaded.",
        "relvit predict runs/photos new.jpg",
        "relvit predict runs/photos new_photos/ --csv results.csv",
        "relvit predict runs/qa new.jpg --question 'What is on the table?'",
        "relvit predict exports/photos-onnx new.jpg",
    ),
    "embed": (
        "It writes a NumPy array of shape (images, channels), for a similarity search or for "
        "clustering. A .images.json file beside the array names the image of each row.",
        "relvit embed runs/photos new_photos/ --out features.npy",
    ),
    "report": (
        "The page has the learning curves, each label's score and the worst mistakes. It is a "
        "single file, and holds some of your images.",
        "relvit report runs/photos",
        "relvit report runs/photos more_photos.csv --out more.html",
    ),
    "audit": (
        "Each row is scored by a linear layer on frozen features that was fitted without it. The "
        "command also lists near-duplicates that lie in two splits, as those flatter a score.",
        "relvit audit runs/photos",
        "relvit audit runs/photos --csv doubts.csv",
    ),
    "pack": (
        "The folder holds the model, its thresholds and scores, and a model card for the Hugging "
        "Face hub. It holds no image, row or path. predict, embed, export and --init-from take it "
        "in place of the run.",
        "relvit pack runs/photos --out packed/photos",
    ),
    "split": (
        "It writes a new table, which tests whether a model generalises to combinations that it "
        "never saw. For example, training may keep ride:horse and wash:bike, while ride:bike "
        "appears only in the test rows. Labels must have the form verb:object.",
        "relvit split photos.csv --out unseen.jsonl",
        "relvit split photos.csv --out unseen.jsonl --pairs 'ride:bike|wash:dog'",
    ),
    "compare": (
        "It prints each variant's mean score, and its difference from the first variant with a 95% "
        "confidence interval. A training flag outside --variant applies to every variant. "
        "--init-from, --distribute and --patience can't be used here.",
        "relvit compare photos.csv --out runs/study \\\n"
        "    --variant 'plain=--aux none' --variant 'guided=--aux relvit'",
    ),
    "export": (
        "By default it writes a SavedModel for TF Serving, which takes the bytes of an image file "
        "and returns label names. The export is checked against the run's model before it appears.",
        "relvit export runs/photos",
        "relvit export runs/photos --to savedmodels/animals --top 3",
    ),
    "verify": (
        "It sends some images to a running TF Serving server. It fails unless the served model "
        "came from this run, has its thresholds, and gives its scores to within 0.001.",
        "relvit verify runs/photos http://localhost:8501",
    ),
    "score": (
        "The predictions can come from any model, and no Keras backend is loaded.",
        "relvit score hico --annotations hico/anno.mat --predictions scores.npy",
    ),
}


def page_of(command: str, summary: str) -> dict[str, Any]:
    """The texts of a command's parser, which prints them as they stand."""
    details, *examples = _COMMANDS[command]
    return {
        "usage": _USAGES.get(command),
        "description": textwrap.fill(f"{summary} {details}", _WIDTH, break_on_hyphens=False),
        "epilog": "examples:\n" + textwrap.indent("\n".join(examples), "  "),
    }

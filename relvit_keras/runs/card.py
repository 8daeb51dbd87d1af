"""A packed run's `README.md`: a model card in the format of the Hugging Face hub."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from huggingface_hub import EvalResult, ModelCardData
from tabulate import tabulate

from relvit_keras.backbones import hub_cache, sources
from relvit_keras.data.tables.records import TRAIN
from relvit_keras.metrics.paired import with_kinds
from relvit_keras.runs import familiar
from relvit_keras.settings import Settings

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_MOST_LABELS = 100


def model_card(run: "Run", settings: Settings, name: str) -> str:
    """`settings` are the run's, without their paths."""
    task, backbone = run.task, settings.backbone
    scored = {
        title: (part, scores)
        for split, scores in (run.stored_scores() or {}).items()
        for title, part in with_kinds(split, scores).items()
        if part.get(task.metric) is not None and split != TRAIN
    }
    dataset = task.hub_tag, "custom", "Its own table"
    results = [
        EvalResult(*dataset, task.metric, part[task.metric], dataset_split=title)
        for title, (part, _) in scored.items()
    ]
    base = sources.canonical(backbone) if sources.is_preset(backbone) else ""
    data = ModelCardData(
        library_name="keras",
        pipeline_tag=task.hub_tag,
        tags=["relvit-keras"],
        base_model=base[len(hub_cache.PREFIX) :].partition("@")[0] if "/" in base else None,
        model_name=name,
        eval_results=results or None,
    )
    return (
        f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(_text(run, settings, name, scored)) + "\n"
    )


def _text(run: "Run", settings: Settings, name: str, scored: Mapping[str, Any]) -> Iterator[str]:
    yield f"# {_plain(name)}"
    looks_at = f"{_plain(settings.backbone)} at {settings.image_size} px"
    yield (
        f"This Keras model was trained with relvit-keras. It is a {settings.model} on "
        f"{looks_at if run.source.has_pixels else 'region features'}, and runs on TensorFlow, JAX "
        "or PyTorch."
    )
    yield "## Use"
    question = ', "What is on the table?"' if run.encoder else ""
    yield (
        "```python\nimport relvit_keras as rk\n\n"
        'run = rk.load_run("hf://USER/NAME")  # This repository, or a folder with its files.\n'
        f'print(run.predict("photo.jpg"{question}))\n```'
    )
    if scored:
        rows = [
            [
                _plain(title) + (f" (out of {split['folds']} folds)" if "folds" in split else ""),
                f"{split['rows']:,}" if "rows" in split else "",
                f"{part[run.task.metric]:.1f}",
                "{:.1f} to {:.1f}".format(*part["interval"]) if part.get("interval") else "",
                f"{blind:.1f}" if (blind := part.get(run.task.blind_metric)) else "",
            ]
            for title, (part, split) in scored.items()
        ]
        yield "## Scores"
        header = [
            "Split",
            "Rows",
            f"{run.task.metric_title}, %",
            "95% interval",
            "Ignoring the image",
        ]
        yield tabulate(rows, header, "github", disable_numparse=True)
        yield (
            "Each row was scored by a fit that left it out, but the validation rows chose some "
            "settings. The model may do worse on images of another kind."
        )
        for title, (part, split) in scored.items():
            if part is split and (unscored := split.get("no_positives")):
                yield (
                    f"The score on {_plain(title)} leaves out {len(unscored):,} of the "
                    f"{len(run.labels):,} labels, for lack of a row to score."
                )
    yield "## Labels"
    others = len(run.labels) - _MOST_LABELS
    more = f", and {others:,} more that `run.json` lists" if others > 0 else ""
    yield f"It scores {', '.join(map(_plain, run.labels[:_MOST_LABELS]))}{more}."
    yield from filter(None, [familiar.remark(run)])


def _plain(text: str) -> str:
    r"""A user's text, which Markdown must not read as a link, a tag or a formula.

    >>> print(_plain("<b>a_b</b> [1](x)"))
    \<b\>a\_b\<\/b\> \[1\]\(x\)
    """
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(text.split()))

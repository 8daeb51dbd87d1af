"""The flags that the benchmarks' recipes share."""

import re
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from typing import Any

from relvit_keras.choices import PROJECTIONS
from relvit_keras.cli.startup import keep_freed_memory, show_messages
from relvit_keras.declaration import add_flag
from relvit_keras.errors import InputError, require_choice
from relvit_keras.settings import DECLARED, FIELDS, names_with

# These say where things are and what to do now. They are no part of the experiment.
INCIDENTAL = ("data", "features", "out", "resume", "submit", *names_with(resume="free"))
_VIEW_SIZE, _SMOKE_SIZE = 224, 64


def add_settings(
    parser: ArgumentParser, *names: str, negatable: bool = False, **defaults: Any
) -> None:
    """Add some of the flags of `relvit train` to your own parser.

    Args:
        parser: The parser to add to. Its result then holds each setting under its name.
        *names: Fields of `Settings`, such as `"batch_size"` for `--batch-size`.
        negatable: Whether each on/off flag also gets a `--no-` form.
        **defaults: Defaults to use in place of those of `Settings`.
    """
    for name in names:
        require_choice("a setting", name, [key for key, rule in DECLARED.items() if rule.help])
        default = defaults.get(name, parser.get_default(name))
        add_flag(
            parser, FIELDS[name], FIELDS[name].default if default is None else default, negatable
        )


class Flags(ArgumentParser):
    """The argument parser of a benchmark recipe, with the flags that all recipes share.

    Args:
        name: The script's name without `.py`. The run folder's default name starts with it.
        description: The text that `--help` starts with.
        **defaults: The paper's settings, as the flags' defaults, such as `epochs=30`.
    """

    def __init__(self, name: str, description: str | None, **defaults: Any) -> None:
        super().__init__(
            f"{name}.py",
            description=description,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.set_defaults(**defaults, recipe=name)
        self.add_argument(
            "data", type=Path, help="The folder that you unpacked the benchmark's downloads in."
        )
        self.add_argument(
            "--out",
            type=Path,
            help="The run folder to write. (default: in runs/, named after the flags)",
        )
        self.switch("--resume", "Continue a stopped run. Give the same flags as when it began.")
        self.switch(
            "--smoke",
            "Train, save and score on a few rows of each split, as a quick check before a long "
            "run.",
        )
        self.switch(
            "--random-weights",
            "Start from random weights: download no backbone, and read no word vectors.",
        )
        self.option(
            "--val-share",
            "The fraction of training images to hold out for choosing the best epoch. With 0, "
            "the last epoch is kept.",
            float,
        )
        add_settings(self, "epochs", "batch_size", "accumulate", "learning_rate", "seed")
        add_settings(self, "dtype", dtype=defaults.get("dtype", "float32"))
        add_settings(self, *names_with(resume="free"))

    def switch(self, flag: str, summary: str) -> None:
        """Add a flag that takes no value, with `summary` as its help."""
        self.add_argument(flag, action="store_true", help=summary)

    def option(self, flag: str, summary: str, kind: Any = str, default: Any = None) -> None:
        """Add a flag that takes a value. `kind` is the value's type, or a list of choices."""
        if default is None:
            default = self.get_default(flag[2:].replace("-", "_"))
        summary += " (default: %(default)s)" * (default is not None)
        how = {"type": kind} if callable(kind) else {"choices": list(kind)}
        self.add_argument(flag, default=default, help=summary, **how)

    def add_relvit(self) -> None:
        """Add the flags that choose a backbone and configure `RelViT`."""
        self.option(
            "--settings",
            "Follow the paper, or the authors' released code, where the two differ.",
            ("paper", "authors"),
            "paper",
        )
        self._default_to(backbone="pvt_v2_b2", image_size=224, aux="relvit")
        self._default_to(aux_projection="mlp", aux_schedule="paper")
        add_settings(self, "backbone", "image_size", "aux", "aux_projection", "aux_weight")
        add_settings(self, "aux_schedule", "queue_size", "sampling", "dictionary_dtype")
        add_settings(self, "symmetric", negatable=True)
        self.option(
            "--losses",
            "Which of the two auxiliary losses to use.",
            ("both", "global", "local"),
            "both",
        )
        self.option(
            "--global-temperature", "The student's temperature in the global loss.", float, 0.1
        )
        self.option("--epsilon", "The epsilon of the AdamW optimizer.", float)

    def add_routing(self) -> None:
        """Add `--parser`, and the flags for the ablations in LR-Capsule's Tables 4 and 5."""
        add_settings(self, "routing", "strength", "parser")

    def add_regions(self) -> None:
        """Add the flags of an MCAN that reads bottom-up region features."""
        self.option(
            "--features",
            "The TSV file of bottom-up features, if it is not in the data folder.",
            Path,
        )
        self.option(
            "--model",
            "lr-mcan has routed capsules, and mcan is the baseline without them.",
            ("lr-mcan", "mcan"),
            "lr-mcan",
        )
        add_settings(self, "glove")

    def read(self, authors: dict[str, Any] | None = None) -> Namespace:
        """Parse the command line, and from now on print the package's messages as `relvit` does.

        Args:
            authors: The defaults of `--settings authors`. A flag that is given always wins.
        """
        flags = self.parse_args()
        behave_as_a_command()
        if "aux_projection" in flags:
            self._default_to(aux_weight=PROJECTIONS[flags.aux_projection].alpha)
            flags = self.parse_args()
        out = flags.out or Path("runs", self._run_name(flags))
        if authors and flags.settings == "authors":
            self.set_defaults(**authors)
        if flags.smoke:
            # Eight rows divide among two, four or eight devices.
            rows = (8 if flags.distribute else 2) * flags.accumulate
            self.set_defaults(epochs=1, batch_size=rows)
        if flags.smoke and "image_size" in flags:
            self.set_defaults(image_size=_SMOKE_SIZE)
        # KerasHub's transformers take one size, so there the image must be as small as the views.
        has_views = "aux" in flags
        takes_any_size = re.search("pvt|resnet|^tiny", getattr(flags, "backbone", "").lower())
        if "backbone" in flags and not takes_any_size:
            self.set_defaults(image_size=_VIEW_SIZE)

        flags = self.parse_args()
        flags.out = out
        if has_views:
            flags.view_size = min(_VIEW_SIZE, flags.image_size) if takes_any_size else None
            if flags.aux == "dino" and flags.losses == "local":
                self.error("--aux dino has no local loss")
        if (
            "model" in flags
            and flags.model == "mcan"
            and self._changed(flags, "routing", "strength")
        ):
            self.error("--model mcan has no routing; for capsules without it, use --routing none")
        return flags

    def _default_to(self, **defaults: Any) -> None:
        self.set_defaults(**{n: v for n, v in defaults.items() if self.get_default(n) is None})

    def _changed(self, flags: Namespace, *names: str) -> list[str]:
        return [name for name in names if getattr(flags, name) != self.get_default(name)]

    def _run_name(self, flags: Namespace) -> str:
        parts = [flags.recipe]
        for name in self._changed(flags, *sorted(vars(flags).keys() - {*INCIDENTAL, "glove"})):
            value = getattr(flags, name)
            parts.append(name if value is True else f"{name}-{Path(str(value)).name}")
        return "_".join(parts)


def behave_as_a_command() -> None:
    keep_freed_memory()
    show_messages()
    sys.excepthook = _explain


def _explain(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """What a user can mend needs no traceback."""
    if isinstance(error, InputError | OSError):
        print(f"error: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)

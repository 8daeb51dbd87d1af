"""How a setting is declared, and the flag that follows from that."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Callable, Collection
from dataclasses import Field, dataclass, field
from typing import Any, Literal, get_args

from relvit_keras.errors import require_choice


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """All that is known of a setting besides its name, type and default.

    Attributes:
        help: For its flag. With none, the setting has no flag.
        unset: What None comes to mean, for the help.
        choices: Its possible values, unless it is None.
        listed: Those of them that the flag offers, if not all.
        check: Called with `name=value`, it raises unless the value will do.
        metavar: For the help; by default N for an integer, and X for a float.
        parse: Reads the flag's text, if the setting's type can't.
        models: The values of `model` that have a use for it, if not all.
        relvit: Its name as an argument of `RelViT`.
        of_epochs: Whether it is about gradient descent, so that giving it rules out `folds`.
        keeps_siglip: Whether a run with this setting and no `backbone` still gets SigLIP 2.
        resume: Whether a resumed run must have the `"same"` value, or is `"free"` to change it.
        init_from: Whether `--init-from` takes it from the old run: `"always"`, or `"by default"`.
        compare: Whether a comparison's variants must have it `"equal"`, or can `"never"` have it.
    """

    help: str = ""
    unset: str = ""
    choices: Collection[str] | None = None
    listed: Collection[str] | None = None
    check: Callable[..., None] | None = None
    metavar: str | None = None
    parse: Callable[[str], Any] | None = None
    models: Collection[str] | None = None
    relvit: str | None = None
    of_epochs: bool = False
    keeps_siglip: bool = False
    resume: Literal["same", "free"] = "same"
    init_from: Literal["always", "by default"] | None = None
    compare: Literal["equal", "never"] | None = None

    def require_valid(self, name: str, value: Any) -> None:
        if value is not None and self.choices:
            require_choice(name, value, list(self.choices))
        if value is not None and self.check:
            self.check(**{name: value})


def setting(default: Any, help: str = "", **rules: Any) -> Any:
    """A field of `Settings`. `rules` are the attributes of a `Declaration`."""
    return field(default=default, metadata={"declaration": Declaration(help=help, **rules)})


def add_flag(
    parser: ArgumentParser, setting: Field[Any], default: Any = SUPPRESS, negatable: bool = False
) -> None:
    """With no `default`, the parsed flags lack it unless it is given."""
    declared: Declaration = setting.metadata["declaration"]
    kind: Any = next(iter(get_args(setting.type)), setting.type)  # Of `int | None`, the `int`.
    shown = (declared.unset or setting.default) if default is SUPPRESS else default
    shown = (declared.unset or None) if shown is None else shown
    options: dict[str, Any] = {"help": declared.help, "default": default}
    if kind is bool:
        options["action"] = BooleanOptionalAction if negatable or declared.unset else "store_true"
    elif declared.choices:
        options["choices"] = list(declared.listed or declared.choices)
    else:
        metavar = declared.metavar or {int: "N", float: "X"}.get(kind)
        options |= {"type": declared.parse or kind, "metavar": metavar}
    if shown is not False and shown not in (None, ()):
        options["help"] += f" (default: {'on' if shown is True else shown})"
    parser.add_argument(flag_of(setting.name), **options)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"

"""Write the API reference, `docs/api/`, from the docstrings of the public names.

python -m tools.api_reference
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import relvit_keras as rk
from relvit_keras.settings import DECLARED, FIELDS, Settings

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs" / "api"
_NOTICE = "<!-- Written by `python -m tools.api_reference`. To change it, edit the docstrings. -->"
_INTRODUCTION = """\
# API reference

All names are written as they are after `import relvit_keras as rk`. In shapes, `B` is the batch
size, `H` and `W` are an image's height and width, `N` is its number of tokens, `C` the channels of
each token, and `L` the number of words in a question."""
_LISTS = {"Args": "Arguments", "Call arguments": "Call arguments", "Attributes": "Attributes"}
_LISTS |= {"Raises": "Raises"}
_PARAGRAPHS = ("Returns", "Yields")
# Keras calls these itself.
_HOOKS = (
    "_", "build", "compute_loss", "compute_mask", "compute_output_", "from_config", "get_",
    "load_own_", "on_", "save_own_", "train_step",
)  # fmt: skip
# The rest of these classes' members are for the package's own use.
_ONLY = {
    "Run": (
        "model", "predict", "embed", "evaluate", "record_metrics", "record_benchmark",
        "write_submissions", "calibrate", "export", "audit", "explain", "pack",
    )
}  # fmt: skip
_LONGEST_LINE = 88


def pages() -> dict[str, str]:
    """Each page's text, by its file's name."""
    public = {name: getattr(rk, name) for name in dir(rk)}
    modules = {name: value for name, value in public.items() if inspect.ismodule(value)}
    index = [
        f"| [`rk.{name}`]({name}.md) | {_summary(module)} |" for name, module in modules.items()
    ]
    front = [_INTRODUCTION, "\n".join(["| Module | Holds |", "|---|---|", *index])]
    for name in sorted(public.keys() - modules.keys(), reverse=True):
        front += _entry(f"rk.{name}", public[name])
    parts = {"README": front} | {name: _module(name, module) for name, module in modules.items()}
    return {f"{name}.md": "\n\n".join([_NOTICE, *texts]) + "\n" for name, texts in parts.items()}


def _module(title: str, module: ModuleType) -> list[str]:
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    index = [
        f"| [`{name}`](#rk{title}{name.lower()}) | {_summary(value)} |"
        for name, value in members.items()
    ]
    texts = [f"# `rk.{title}`", f"{_summary(module)} [All modules](README.md)."]
    texts.append("\n".join(["| Name | Summary |", "|---|---|", *index]))
    for name, value in members.items():
        texts += _entry(f"rk.{title}.{name}", value)
    return texts


def _entry(path: str, value: Any, level: int = 2) -> Iterator[str]:
    yield f"{'#' * level} `{path}`"
    function = value.__init__ if inspect.isclass(value) else value
    if (inspect.isfunction(function) or inspect.ismethod(function)) and value is not Settings:
        yield f"```text\n{_signature(path, function)}\n```"
    yield from _markdown(_docstring(value, path))
    if value is Settings:
        yield "**Fields**"
        yield "\n".join(_setting(name) for name, rule in DECLARED.items() if rule.help)
    if inspect.isclass(value):
        for name, member in _members(value).items():
            yield from _entry(f"{value.__name__}.{name}", member, level + 1)


def _members(kind: type) -> dict[str, Any]:
    """The documented methods and properties that this package gives a public class."""
    modules = ((base, base.__module__.split(".")) for base in kind.__mro__)
    own = [base for base, module in modules if module[0] == rk.__name__ and "backend" not in module]
    names = [name for base in own for name in vars(base) if not name.startswith(_HOOKS)]
    return {
        name: member
        for name in _ONLY.get(kind.__name__, names)
        if inspect.isroutine(member := getattr(kind, name, None))
        or isinstance(member, property | cached_property)
        if member.__doc__
    }


def _signature(path: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    inside = str(inspect.Signature(parameters))[1:-1]
    if len(path) + len(inside) + 2 <= _LONGEST_LINE:
        return f"{path}({inside})"
    lines = textwrap.wrap(inside, _LONGEST_LINE - 4, break_on_hyphens=False)
    return "\n".join([f"{path}(", *(f"    {line}" for line in lines), ")"])


def _setting(name: str) -> str:
    rule, default = DECLARED[name], FIELDS[name].default
    text = f"- `{name}={default!r}`: {rule.help}"
    if rule.choices:
        text += f" Choices: {', '.join(f'`{x}`' for x in rule.listed or rule.choices)}."
    return text + f" None means: {rule.unset}." * bool(rule.unset)


def _docstring(value: Any, path: str = "") -> str:
    if not value.__doc__:
        raise ValueError(f"{path or value} is public, and has no docstring")
    return re.sub(r"`docs/(\S+\.md)`", r"[\1](../\1)", inspect.cleandoc(value.__doc__))


def _summary(value: Any) -> str:
    return " ".join(_docstring(value).split("\n\n")[0].split()).replace("|", "\\|")


def _markdown(docstring: str) -> Iterator[str]:
    """Of a docstring in Google's style. An indented block is a formula or a piece of code."""
    for block in docstring.split("\n\n"):
        first, _, rest = block.partition("\n")
        title, body = first.removesuffix(":"), textwrap.dedent(rest)
        if title in _LISTS:
            yield f"**{_LISTS[title]}**"
            entries = re.sub(r"^(\S+): ", r"- `\1`: ", body, flags=re.M)
            yield re.sub(r"^    ", "  ", entries, flags=re.M)
        elif title in _PARAGRAPHS:
            yield f"**{title}**"
            yield body
        elif title == "Example":
            yield "**Example**"
        elif block.startswith(">>>"):
            yield f"```pycon\n{block}\n```"
        elif block.startswith("    "):
            yield f"```text\n{textwrap.dedent(block)}\n```"
        else:
            yield block


def main() -> None:
    fresh = pages()
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.glob("*.md"):
        path.unlink()
    for name, text in fresh.items():
        (FOLDER / name).write_text(text)


if __name__ == "__main__":
    main()

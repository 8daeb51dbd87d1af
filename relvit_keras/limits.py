"""The sizes past which input is refused. `docs/data.md` states them."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from relvit_keras.errors import InputError, require_positive

PIXELS = 250_000_000  # Phones reach 200 million.
IMAGE_SIZE = 2048
QUESTION_CHARACTERS = 5000
LABEL_CHARACTERS = 1000  # And those of a concept, a group or a split.
PATH_CHARACTERS = 5000
CELL_CHARACTERS = 100_000_000  # In a CSV file, whose ignored column may hold a mask or an image.
MAX_WORDS = 256  # Routing's memory grows with its square.
CLASSES = 50_000  # ImageNet-21k has 21,841.
FOLDS = 20

_CONTAINER = Path("/sys/fs/cgroup/memory.max")
_SMALLER_DICTIONARY = (
    "Use fewer concepts, a smaller image size, a float16 dictionary (--dictionary-dtype), or "
    "--aux esvit, which has none"
)


def require_pixels(width: int, height: int) -> None:
    if width * height > PIXELS:
        raise InputError(f"{width:,} x {height:,} is over {PIXELS:,} pixels; scale the image down")


def require_short(question: str) -> None:
    if len(question) > QUESTION_CHARACTERS:
        raise InputError(
            f"the question {question[:30]!r}... has {len(question):,} characters; shorten it to "
            f"{QUESTION_CHARACTERS:,}"
        )


def require_at_most(name: str, value: int | None, most: int) -> None:
    if value is not None and value > most:
        raise InputError(f"{name} must be at most {most:,}; got {value:,}")


def up_to(most: int) -> Callable[..., None]:
    """A check like `require_positive`, with this limit too."""

    def require(**values: int) -> None:
        require_positive(**values)
        for name, value in values.items():
            require_at_most(name, value, most)

    return require


def require_dictionary_fits(size: int, copies: int = 1, free_on_gpu: float = math.inf) -> None:
    """Sizes are in bytes. Writing a checkpoint takes a second copy, which is never on a GPU."""
    if size > free_on_gpu:
        raise InputError(
            f"the dictionary would take {size / 1e9:,.1f} GB, but {free_on_gpu / 1e9:,.1f} GB are "
            f"free on the GPU. {_SMALLER_DICTIONARY}"
        )
    if size * copies > (free := free_memory()):
        raise InputError(
            f"the dictionary would take {size / 1e9:,.1f} GB"
            f"{', and as much again while it is saved' * (copies > 1)}, but {free / 1e9:,.1f} GB "
            f"are free. {_SMALLER_DICTIONARY}"
        )


def free_memory() -> float:
    """The least that the machine, any container and any `ulimit -v` leave."""
    try:
        import psutil
    except ImportError:  # The layers need only Keras.
        return float("inf")
    process = psutil.Process()
    used, left = process.memory_info(), [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # No container, or its limit is "max".
        left.append(int(_CONTAINER.read_text()) - used.rss)
    if psutil.LINUX and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        left.append(cap - used.vms)
    return min(left)

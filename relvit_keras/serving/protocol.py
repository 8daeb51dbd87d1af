"""What an export and its client agree on. `docs/serving.md` gives the format."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

FORMAT_VERSION = 1
PREDICT, ASK, PARSE, EMBED, CARD = "serving_default", "ask", "parse", "embed", "card"
MAX_PIXELS = 64_000_000

# By name. Text is `str` and an image is `bytes`, each in an array of objects.
Tensors: TypeAlias = dict[str, NDArray[Any]]


class ServingError(OSError):
    """The server could not be reached in time, or it refused. The message holds its own words."""

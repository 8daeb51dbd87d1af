"""Names for what has no one type."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[Any, ...]
# `Settings`, with its defaults filled in. The tasks come before it, and so can't import it.
Filled: TypeAlias = Any

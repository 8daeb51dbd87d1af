"""What the user says about a table that the table can't say itself."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Hints:
    """Each field is the flag of the same name. `load_table` documents them."""

    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    label_separator: str | None = None
    images: str | os.PathLike[str] | None = None


NO_HINTS = Hints()

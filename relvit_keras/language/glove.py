"""Word vectors from a GloVe text file."""

import os
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from relvit_keras.errors import InputError


def read_glove(
    path: str | os.PathLike[str], vocabulary: Collection[str]
) -> dict[str, NDArray[np.float32]]:
    """Read the vectors of the words in `vocabulary` from a GloVe file, without loading all of it.

    Each line is a word and its numbers, with spaces between. fastText's `.vec` files work too.
    """
    wanted, vectors, width = set(vocabulary), {}, 0
    try:
        with open(path, encoding="utf-8-sig") as file:
            for row, line in enumerate(file, start=1):
                word, _, numbers = line.rstrip().partition(" ")
                if not line.strip() or (row == 1 and (word + numbers).isdigit()):
                    continue  # fastText's first line is two counts.
                width = width or len(numbers.split())
                if word not in wanted or word in vectors:
                    continue
                cells = numbers.split()
                if len(cells) <= width:  # With more, this is a phrase that starts with the word.
                    vectors[word] = _vector(cells, width, f"{path}, row {row}")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; if it is an archive, unpack it") from error
    if not vectors:
        raise InputError(f"{path}: no line starts with a word of the questions, then a space")
    return vectors


def _vector(cells: list[str], width: int, place: str) -> NDArray[np.float32]:
    if not 0 < len(cells) == width:
        raise InputError(f"{place}: {len(cells)} numbers, where the first row has {width}")
    try:
        return np.asarray_chkfinite(cells, np.float32)
    except ValueError as error:
        raise InputError(f"{place}: {error}") from error

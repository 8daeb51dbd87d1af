"""Time `relvit split` on a generated table, and on a tenth of its rows and pairs.

python benchmarks/splitting.py [--rows N] [--pairs N]
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from _timing import processor
from tabulate import tabulate

from relvit_keras.data import systematic_split
from relvit_keras.data.tables.reading import read_table, write_table

REPEATS = 3


def write_pairs(path: Path, rows: int, pairs: int) -> None:
    """Every third row has two pairs. None is a test row, so the split picks those too."""
    verbs = round(pairs**0.5)
    names = [f"verb{number % verbs}:thing{number // verbs}" for number in range(pairs)]
    others = np.random.default_rng(0).integers(pairs, size=rows).tolist()
    lines = [
        f"{row}.jpg,{names[row % pairs]}" + f"|{names[other]}" * (row % 3 == 0)
        for row, other in enumerate(others)
    ]
    path.write_text("\n".join(["image,labels", *lines]))


def seconds(rows: int, pairs: int) -> float:
    """The command's work, without Python's start."""
    with TemporaryDirectory() as folder:
        write_pairs(path := Path(folder, "table.csv"), rows, pairs)
        start = time.process_time()
        write_table(systematic_split(read_table(path)), path.with_suffix(".jsonl"))
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Time relvit split on a long table.")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--pairs", type=int, default=20_000)
    arguments = parser.parse_args()
    sizes = [(arguments.rows // scale, arguments.pairs // scale) for scale in (10, 1)]
    times = np.median([[seconds(*size) for size in sizes] for _ in range(REPEATS)], axis=0)
    results = [[*size, taken] for size, taken in zip(sizes, times, strict=True)]
    print(
        processor(), tabulate(results, ["rows", "pairs", "CPU seconds"], floatfmt=".2f"), sep="\n"
    )
    print(f"Ten times the size takes {times[1] / times[0]:.1f} times as long.")


if __name__ == "__main__":
    main()

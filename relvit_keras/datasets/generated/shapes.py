"""Drawn scenes with questions, whose colour and shape pairs swap between two conditions."""

import csv
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from relvit_keras.datasets.generated.scenes import new_table_path
from relvit_keras.datasets.generated.shape_questions import QUESTION_TYPES, Thing, ask
from relvit_keras.errors import InputError, require_choice
from relvit_keras.progress import progress

_COLOURS = {
    "gray": (150, 150, 150),
    "blue": (50, 90, 240),
    "brown": (135, 80, 30),
    "yellow": (250, 230, 50),
    "red": (230, 40, 40),
    "green": (40, 170, 50),
    "purple": (160, 50, 210),
    "cyan": (50, 220, 225),
}
_FIRST, _SECOND = list(_COLOURS)[:4], list(_COLOURS)[4:]
_PALETTES = {
    "A": {"square": _FIRST, "triangle": _SECOND, "circle": _FIRST + _SECOND},
    "B": {"square": _SECOND, "triangle": _FIRST, "circle": _FIRST + _SECOND},
}
_SIMPLE_COLOURS = ["blue", "yellow", "red", "green"]
_SIDES = {"square": 4, "triangle": 3, "circle": 32}
_RADII = {"small": 0.11, "large": 0.17}  # As shares of the scene's side.
_CANVAS = 192
_MOST_SIMPLE = 50_000  # Of the 83,456 that a condition has.
_QUADRANTS = [(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)]


def draw_question_scenes(
    folder: str | os.PathLike[str],
    counts: Mapping[str, int],
    size: int = 48,
    seed: int = 0,
    question_types: Collection[str] = QUESTION_TYPES,
    *,
    simple: bool = False,
) -> Path:
    """Draw scenes of two to four shapes, and write a table of questions about them.

    As in CLEVR-CoGenT, squares are gray, blue, brown or yellow in condition A, and triangles red,
    green, purple or cyan. B swaps the two lists, and circles take any colour. The table has each
    question's type, concepts and parse tree, so training on it needs no parser.

    Args:
        folder: Where to write `images/` and `table.csv`. The table's path is returned.
        counts: The number of scenes in each split. A split whose name ends in `_b` is in condition
            B.
        size: The side of each image.
        seed: The random seed. A scene and its questions depend only on this, the split's name and
            the scene's number.
        question_types: Which to keep, of "attribute", "count", "comparison" and "relation".
        simple: Use only blue, yellow, red and green, and centre each shape in its own quadrant. A
            backbone with random weights learns such scenes much sooner. No scene appears in two
            splits.
    """
    for kind in question_types:
        require_choice("question_types", kind, QUESTION_TYPES)
    if simple and sum(counts.values()) > _MOST_SIMPLE:
        raise InputError(f"simple scenes are few: draw at most {_MOST_SIMPLE:,}")
    split_of: dict[frozenset[Thing], str] = {}  # Simple scenes recur, and splits may share none.
    colours = _colours(simple)
    path = new_table_path(folder)
    wanted = [(split, number) for split, count in counts.items() for number in range(count)]
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(
            ["image", "question", "answer", "split", "question_type", "concepts", "heads"]
        )
        for split, number in progress(wanted, "Drawing scenes"):
            rng = np.random.default_rng([seed, number, *split.encode()])
            condition = "B" if split.endswith("_b") else "A"
            things = sample_scene(rng, condition, simple)
            while simple and split_of.setdefault(frozenset(things), split) != split:
                things = sample_scene(rng, condition, simple)
            name = f"images/{split}_{number:05}.png"
            draw(things, size).save(path.parent / name)
            for kind, (words, heads), answer in ask(things, colours, list(_SIDES), rng):
                if kind not in question_types:
                    continue
                named = {word.removesuffix("s") for word in words} & {*_COLOURS, *_SIDES}
                concepts = "" if answer in ("no", "0") else "|".join(sorted(named))
                tree = " ".join(map(str, heads))
                table.writerow([name, " ".join(words), answer, split, kind, concepts, tree])
    return path


def sample_scene(rng: np.random.Generator, condition: str, simple: bool = False) -> list[Thing]:
    shapes = rng.choice(list(_SIDES), rng.integers(2, 5)).tolist()
    sizes = rng.choice(list(_RADII), len(shapes)).tolist()
    radii = np.array([_RADII[size] for size in sizes])[:, None]
    places = rng.permutation(_QUADRANTS)[: len(shapes)] if simple else _places_apart(rng, radii)
    palettes = {
        shape: [colour for colour in palette if colour in _colours(simple)]
        for shape, palette in _PALETTES[condition].items()
    }
    return [
        Thing(size, str(rng.choice(palettes[shape])), shape, x, y)
        for size, shape, (x, y) in zip(sizes, shapes, places.tolist(), strict=True)
    ]


def _colours(simple: bool) -> list[str]:
    return _SIMPLE_COLOURS if simple else list(_COLOURS)


def _places_apart(rng: np.random.Generator, radii: NDArray[np.float64]) -> NDArray[np.float64]:
    while True:
        places = rng.uniform(radii, 1 - radii, (200, len(radii), 2))
        gaps = np.linalg.norm(places[:, :, None] - places[:, None], axis=-1) + np.eye(len(radii))
        if len(apart := places[(gaps > radii + radii.T).all(axis=(1, 2))]):
            return apart[0]


def draw(things: list[Thing], size: int) -> Image.Image:
    scene = Image.new("RGB", (_CANVAS, _CANVAS), (25, 25, 25))
    for thing in things:
        circle = (thing.x * _CANVAS, thing.y * _CANVAS, _RADII[thing.size] * _CANVAS)
        ImageDraw.Draw(scene).regular_polygon(
            circle, _SIDES[thing.shape], fill=_COLOURS[thing.color]
        )
    return scene.resize((size, size), Image.Resampling.BOX)

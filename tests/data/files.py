"""Small folders of tables and images."""

import json
from pathlib import Path

from PIL import Image

from relvit_keras.data import load_table
from relvit_keras.tasks.tables import table_warnings


def write(folder, name, content):
    """Text as it is, and anything else as JSON."""
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path


def draw(folder, *names):
    """Each of a colour of its own."""
    for colour, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), colour).save(folder / name, "PNG")


def read(path, **hints):
    return load_table(path, val_share=0, **hints)


def rows(table, folder):
    """As `image labels split`, with `|` between labels."""
    return [
        f"{Path(row.image).relative_to(folder).as_posix()} {'|'.join(row.labels)} {row.split}"
        for row in table.records
    ]


def warned(table):
    return "\n".join(table_warnings(table))

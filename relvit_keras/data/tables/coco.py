"""COCO's JSON: an image's labels are the categories of its objects."""

from dataclasses import replace
from typing import Annotated

import msgspec

from relvit_keras.data.tables.json_rows import json_sheet
from relvit_keras.data.tables.sheets import Sheet
from relvit_keras.data.tables.table_file import TableFile, column_key
from relvit_keras.errors import InputError, counted, some_of


class _Image(msgspec.Struct):
    id: str
    file_name: str = ""
    coco_url: str | None = None  # LVIS gives only this.


class _Segment(msgspec.Struct):
    category_id: str


class _CocoAnnotation(msgspec.Struct):
    image_id: str
    category_id: str | None = None
    segments_info: list[_Segment] | None = None  # In a panoptic file.


class _Category(msgspec.Struct):
    id: str
    name: Annotated[str, msgspec.Meta(min_length=1)]


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_CocoAnnotation] = []
    categories: list[_Category] = []


def read_coco(found: TableFile) -> Sheet | None:
    """A row's number is its image's place in `images`."""
    source, whole, need_labels = found.path, found.whole, found.reading.need_labels
    if "image" in whole or not isinstance(whole.get("images"), list):
        return None
    if "annotations" not in whole and "categories" not in whole:
        return None
    try:
        file = msgspec.convert(whole, _Coco)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise InputError(f"{source}: not COCO JSON: {error}") from error
    names = {category.id: category.name for category in file.categories}
    if clashes := [c.id for c in file.categories if c.name != names[c.id]]:
        raise InputError(f"{source}: several categories have the id {some_of(clashes)}")
    categories: dict[str, set[str]] = {}
    for image in file.images:
        if image.id in categories:
            raise InputError(f"{source}: several images have the id {image.id!r}")
        categories[image.id] = set()

    strays = [a.image_id for a in file.annotations if a.image_id not in categories]
    for place, annotation in enumerate(file.annotations if need_labels else [], start=1):
        if annotation.category_id is not None:
            ids = [annotation.category_id]
        elif annotation.segments_info is not None:
            ids = [segment.category_id for segment in annotation.segments_info]
        else:
            raise InputError(
                f"{source}: annotation {place} has no 'category_id'. Labels come from a file of "
                "objects, such as instances_train2017.json, and not from captions"
            )
        if unknown := [number for number in ids if number not in names]:
            raise InputError(
                f"{source}: annotation {place} has the category_id {unknown[0]}, which "
                "'categories' lacks"
            )
        categories.get(annotation.image_id, set()).update(ids)

    # An image's other keys may give its split or its group. A file with no objects has no labels.
    rows = (
        {key: cell for key, cell in cells.items() if column_key(key) not in ("image", "labels")}
        | {"image": image.file_name or image.coco_url}
        | {"labels": [names[n] for n in categories[image.id]] if file.annotations else None}
        for image, cells in zip(file.images, whole["images"], strict=True)
    )
    sheet = replace(json_sheet(source, enumerate(rows, start=1)), is_export=True)
    if strays:
        sheet.notes.append(
            f"passed over {counted(len(strays), 'annotation')} whose image_id is not in 'images', "
            f"such as {strays[0]!r}"
        )
    return sheet

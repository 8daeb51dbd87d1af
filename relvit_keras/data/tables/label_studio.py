"""Label Studio's exports: its tasks in JSON, and their flat forms, JSON-MIN and CSV."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec

from relvit_keras.data.tables.columns import names_groups
from relvit_keras.data.tables.json_rows import json_sheet, parse_json
from relvit_keras.data.tables.names import has_image_suffix, split_kind
from relvit_keras.data.tables.sheets import Fault, Reading, Sheet, row_fault, tick_of
from relvit_keras.data.tables.table_file import TableFile, column_key, unwrapped
from relvit_keras.errors import InputError, counted, some_of

_BOOKKEEPING = {
    "id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement",
}  # fmt: skip
_OWN_COLUMNS = {"question", "question_type", "split", "group", "concepts"}
_SAMPLE = 100
# Between the names of a taxonomy's path, until it is known whether the last will do.
_STEP = "\x1f"


class _Result(msgspec.Struct):
    from_name: str = "label"
    value: dict[str, Any] = {}


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    meta: Any = None
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # Their name before version 1.0.


# A task's number, its data, and for each of its annotations, what each control says.
_Labelled = tuple[int, dict[str, Any], list[dict[str, list[str]]]]


def _is_task(value: object) -> bool:
    return (
        isinstance(value, dict)
        and "image" not in value
        and isinstance(value.get("data"), dict)
        and not value.keys().isdisjoint(("annotations", "completions", "predictions"))
    )


def _is_flat_export(sheet: Sheet) -> bool:
    """One that is already a plain table of this package is left to be read as that."""
    names = set(sheet.names)
    for name in names & {"labels", "answer", "answers"} if "image" in names else ():
        # Only an export leaves it out where someone found nothing.
        is_whole = name != "labels" or all(sheet.column(name)) or "|" in "".join(sheet.texts(name))
        if is_whole and not any(map(_regions_labels, sheet.column(name))):
            return False
    if "annotation_id" in names and names & {"lead_time", "created_at", "choice"}:
        return True
    # Without its bookkeeping, only its shape tells: regions or paths, and no plainer labels.
    marked = {n for n in names if any(map(_regions_labels, islice(sheet.column(n), _SAMPLE)))}
    return bool(marked and names & {"label", "labels"} <= marked)


def read_tasks(file: TableFile) -> Sheet | None:
    (values, faults), hints = file.json, file.reading.hints
    if not _is_task(file.whole):
        values = list(enumerate(unwrapped(file.whole), start=1)) or values
    if not any(_is_task(value) for _, value in values[:_SAMPLE]):
        return None
    tasks: list[_Labelled] = []
    for line, value in values:
        try:
            task = msgspec.convert(value, _Task)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            faults.append(row_fault(file.path, line, f"not a task of Label Studio: {error}"))
            continue
        done = [a for a in task.annotations or task.completions if not a.was_cancelled]
        done = [annotation for annotation in done if annotation.ground_truth] or done
        # Typed text answers a question. Beside labels it is a remark.
        with_text = bool(hints.label_column) or _has_question(task.data, file.reading)
        data = {"meta": task.meta} | task.data if task.meta else task.data
        tasks.append((line, data, [_by_control(one, with_text) for one in done]))
    return _agreed_sheet(file, tasks, faults)


def read_flat_export(file: TableFile) -> Sheet | None:
    """JSON-MIN or CSV: each row is an annotation, and nothing marks a task's own columns."""
    flat, hints = file.sheet, file.reading.hints
    if not _is_flat_export(flat):
        return None
    given = hints.image_column, hints.split_column, hints.question_column, hints.group_column
    free = [
        name
        for name in flat.names
        if name not in {*_BOOKKEEPING, *_OWN_COLUMNS, *map(column_key, given)}
    ]
    free = [n for n in free if not (names_groups(n) or any(map(_is_address, flat.column(n))))]
    free = [
        n for n in free if not (n.startswith("meta") or "." in n or _are_splits(set(flat.texts(n))))
    ]
    marked = [name for name in free if any(map(_regions_labels, flat.column(name)))]
    usual = [name for name in free if name in ("choice", "choices", "label", "labels", "answer")]
    chosen = [name for name in free if name == column_key(hints.label_column)]
    controls = chosen or list(dict.fromkeys(marked + usual)) or free
    if file.reading.need_labels and len(free) > 1 and not (chosen or marked or usual):
        raise flat.refusal(f"{some_of(free)} may each hold the labels; choose with --label-column")
    tasks: dict[object, _Labelled] = {}
    for line, cells in flat.rows:
        data = {name: cell for name, cell in cells.items() if name not in controls}
        said = {n: _flat_labels(cells[n]) for n in controls if cells.get(n) not in (None, "")}
        # Two people's rows for one task share its id. One who found nothing leaves no control.
        key = str(cells.get("id") or f"row {line}"), str(cells.get("image"))
        done = tasks.setdefault(key, (line, data, []))[2]
        if said or cells.get("annotation_id"):
            done.append(said)
    sheet = _agreed_sheet(file, list(tasks.values()), flat.faults)
    if not chosen and (ignored := [name for name in free if name not in controls]):
        sheet.notes.append(
            f"the labels are read from {some_of(controls)}, and not from {some_of(ignored)}"
        )
    return sheet


def _has_question(data: dict[str, Any], reading: Reading) -> bool:
    return (column_key(reading.hints.question_column) or "question") in map(column_key, data)


def _are_splits(names: set[str]) -> bool:
    return len(names) > 1 and all(map(split_kind, names))


def _controls(file: TableFile, tasks: Sequence[_Labelled]) -> tuple[list[str], list[str]]:
    """The names of those that give labels, and of any in which people chose a split."""
    labels = defaultdict(set)
    for said in (said for *_, done in tasks for said in done):
        for name in filter(said.get, said):
            labels[name].update(said[name])
    splits = [name for name in labels if _are_splits(labels[name])]
    controls, chosen = sorted(labels.keys() - splits), column_key(file.reading.hints.label_column)
    if chosen and chosen in labels:
        return [chosen], []
    if not file.reading.need_labels:
        return controls, splits
    if chosen and "label_column" not in file.reading.recalled:
        raise InputError(
            f"{file.path}: --label-column names {chosen!r}, and the labels are under "
            f"{some_of(controls) or 'no name'}"
        )
    if len(yes_or_no := [name for name in controls if any(map(tick_of, labels[name]))]) > 1:
        raise InputError(
            f"{file.path}: {some_of(yes_or_no)} each say yes or no, so their labels can't be "
            "joined. Choose one with --label-column"
        )
    return controls, splits


def _agreed_sheet(file: TableFile, tasks: Sequence[_Labelled], faults: list[Fault]) -> Sheet:
    """A row for each task, with what its annotations agree on."""
    source, need_labels = file.path, file.reading.need_labels
    (controls, splits), notes = _controls(file, tasks), []
    if len(controls) > 1:
        notes.append(f"the labels of {some_of(controls)} are joined; --label-column picks one")
    name_of = _short_names(
        {x for *_, done in tasks for said in done for n in said for x in said[n]}
    )
    rows, undone, disputed, unsettled = [], [], [], []
    for line, data, done in tasks:
        cells = {
            key: cell for key, cell in data.items() if column_key(key) not in ("labels", "answer")
        }
        cells |= {name: said[name][0] for said in done for name in splits if said.get(name)}
        opinions = [
            sorted({name_of[x] for name in controls for x in said.get(name, [])}) for said in done
        ]
        votes = [label for opinion in opinions for label in opinion]
        has_question = _has_question(data, file.reading)
        if need_labels and not (votes if has_question else done):
            undone.append(line)
        elif has_question:
            rows.append((line, cells | {"answer": votes}))
        else:
            counts = Counter(votes)
            if any(count < len(done) for count in counts.values()):
                disputed.append(line)
            kept = [label for label in counts if 2 * counts[label] >= len(done)]
            if need_labels and all(opinions) and not kept:  # No one said that it shows nothing.
                unsettled.append(line)
            else:
                rows.append((line, cells | {"labels": kept}))
    if undone and not rows:
        raise InputError(f"{source}: no task has an annotation that was not cancelled")
    if undone:
        notes.append(
            f"passed over {counted(len(undone), 'task')}, first row {undone[0]}: skipped or not "
            "yet annotated"
        )
    if disputed:
        notes.append(
            f"the annotations of {counted(len(disputed), 'task')} disagree, first row "
            f"{disputed[0]}; a label is kept if at least half of them give it"
        )
    if unsettled:
        notes.append(
            f"passed over {counted(len(unsettled), 'task')}, first row {unsettled[0]}: no label "
            "has half of the annotations"
        )
    return replace(json_sheet(source, rows, faults), notes=notes, is_export=True)


def _short_names(paths: set[str]) -> dict[str, str]:
    """A taxonomy's path goes by its last name, unless another ends in the same."""
    last = {path: path.rpartition(_STEP)[2] for path in paths}
    uses = Counter(last.values())
    return {p: last[p] if uses[last[p]] == 1 else p.replace(_STEP, " > ") for p in paths}


def _is_address(cell: object) -> bool:
    return isinstance(cell, str) and ("://" in cell or has_image_suffix(cell.strip()))


def _by_control(annotation: _Annotation, with_text: bool) -> dict[str, list[str]]:
    said: dict[str, list[str]] = defaultdict(list)
    for result in annotation.result:
        said[result.from_name.strip().lower()] += _labels(result.value, with_text)
    return said


def _labels(value: dict[str, Any], with_text: bool = False) -> Iterator[str]:
    """From `choices`, `taxonomy`, and `rectanglelabels` and its kin."""
    for key, items in value.items():
        is_known = key in ("choices", "taxonomy") or key.endswith("labels")
        if isinstance(items, list) and (is_known or (with_text and key == "text")):
            names = (_STEP.join(map(str, x)) if isinstance(x, list) else x for x in items)
            yield from (name for name in names if isinstance(name, str))


def _regions(cell: object) -> list[object]:
    if isinstance(cell, str) and cell.startswith(('{"', '[{"')):  # The CSV holds JSON.
        with suppress(json.JSONDecodeError, RecursionError):
            cell = parse_json(cell)
    return cell if isinstance(cell, list) else [cell]


def _regions_labels(cell: object) -> list[str]:
    return [x for region in _regions(cell) if isinstance(region, dict) for x in _labels(region)]


def _flat_labels(cell: object) -> list[str]:
    """A single choice is written as bare text."""
    return [x for x in _regions(cell) if isinstance(x, str)] + _regions_labels(cell)

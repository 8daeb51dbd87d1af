from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import relvit_keras as rk
from relvit_keras.data import Table, load_table, systematic_split
from relvit_keras.data.tables.records import Record

PAIRS = [f"{verb}:{thing}" for verb in "abc" for thing in "xyz"]


def table_of(*rows):
    return Table(Path("t.csv"), tuple(Record(f"{n}.png", *row) for n, row in enumerate(rows)))


def labels_in(table, split):
    return {label for row in table.records if row.split == split for label in row.labels}


def parts(labels):
    return {part for label in labels for part in label.split(":")}


@given(st.lists(st.sets(st.sampled_from(PAIRS), max_size=3), max_size=20), st.integers(0, 99))
def test_unseen_pairs_leave_training_and_their_parts_stay(several, seed):
    training = [*([pair] for pair in PAIRS), *map(sorted, several)]
    whole = table_of(
        *((tuple(labels), (), "train") for labels in training),
        *(((pair,), (), split) for pair in PAIRS for split in ("val", "test")),
    )
    table = systematic_split(whole, 0.34, seed=seed)
    unseen = set(PAIRS) - labels_in(table, "train")
    assert len(unseen) == 3 and unseen.isdisjoint(labels_in(table, "val"))
    assert parts(labels_in(table, "train")) == parts(PAIRS)
    assert table.rows("test") == whole.rows("test")
    assert table.rows("train") == [r for r in whole.rows("train") if unseen.isdisjoint(r.labels)]


def test_a_pair_that_training_never_had_leaves_validation_too():
    rows = [((pair,), (), split) for pair in PAIRS for split in ("train", "val", "test")]
    rows.remove((("c:y",), (), "train"))
    table = systematic_split(table_of(*rows), pairs=["a:x"])
    assert labels_in(table, "val") == set(PAIRS) - {"a:x", "c:y"}


def test_a_table_with_no_test_rows_gets_some():
    table = systematic_split(table_of(*(((p,), (), "train") for p in PAIRS * 10)), pairs=["a:x"])
    assert (len(table.rows("train")), len(table.rows("test"))) == (64, 18)


@pytest.mark.parametrize(
    ("labels", "pairs", "message"),
    [
        (["cat", "dog"], None, "every label to be verb:object"),
        (["a:x", "b:y"], None, "no pair can leave"),
        (PAIRS, ["a:x", "a:y", "a:z"], "would lose 'a:' altogether"),
        (PAIRS, ["a:w"], "no test row has 'a:w'"),
    ],
)
def test_what_cannot_be_split_is_refused(labels, pairs, message):
    with pytest.raises(rk.InputError, match=message):
        systematic_split(table_of(*(((x,), (), "train") for x in labels * 5)), pairs=pairs)


def test_the_longest_questions_become_unseen(relvit, question_scenes, tmp_path):
    result = relvit("split", question_scenes, "--out", tmp_path / "new.jsonl", "--json")
    whole, table = (load_table(p, val_share=0) for p in (question_scenes, tmp_path / "new.jsonl"))

    def rows(table, split, is_long=None):
        return [
            (row.image, row.question, row.labels, row.heads, row.concepts)
            for row in table.rows(split)
            if is_long in (None, len(row.question.split()) > result["most_words"])
        ]

    assert rows(table, "train") == rows(whole, "train", is_long=False)
    assert rows(table, "seen") == rows(whole, "test", is_long=False)
    assert rows(table, "unseen") == rows(whole, "test", is_long=True)
    assert 0 < result["left_out"] == len(whole) - len(table) < 0.3 * len(whole)
    assert "File exists" in relvit("split", question_scenes, "--out", table.source, status=1)
    assert "already split" in relvit("split", table.source, "--out", tmp_path / "b.jsonl", status=1)


def test_a_pair_that_leaves_with_another_leaves_val_too():
    alone = [(pair,) for pair in PAIRS if pair != "b:y"]
    whole = table_of(
        *((labels, (), "train") for labels in (*alone, ("a:x", "b:y"))),
        *(((pair,), (), split) for pair in PAIRS for split in ("val", "test")),
    )
    table = systematic_split(whole, pairs=["a:x"])
    assert labels_in(table, "val") == labels_in(table, "train") == set(PAIRS) - {"a:x", "b:y"}


def test_copies_stay_together_and_a_linked_folder_works(relvit, tmp_path):
    lines = ["image,labels"]
    for number in range(180):
        Image.new("RGB", (1, 1), number % 135).save(tmp_path / f"{number}.png")
        lines.append(f"{number}.png,{PAIRS[number % 9]}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    (real := tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "link").symlink_to(real)
    relvit("split", tmp_path / "t.csv", "--out", tmp_path / "link/s.jsonl", "--share", 0.1)
    assert not relvit("check", real / "s.jsonl", "--json")["problems"]

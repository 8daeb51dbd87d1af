import gzip
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from scipy.io import loadmat, savemat

from relvit_keras.data import load_cogent, load_gqa, load_hico, load_vqa, load_vqa_cp, store_regions
from relvit_keras.datasets.hico import class_lists
from relvit_keras.errors import InputError
from tests import standins
from tests.standins import HICO_LABELS, read, write

GQA_TRAIN = "questions1.2/train_balanced_questions.json"
VQA_TRAIN = "v2_mscoco_train2014_annotations.json"
# Each reader's layout, one of its files, and the site that has it.
READERS = {
    load_hico: ("hico", "anno.mat", "umich-ywchao-hico.github.io"),
    load_gqa: ("gqa", GQA_TRAIN, "stanford.edu/people/dorarad/gqa"),
    load_cogent: ("cogent", "questions/CLEVR_valB_questions.json", "jcjohns/clevr"),
    load_vqa: ("vqa", VQA_TRAIN, "visualqa.org"),
    load_vqa_cp: ("vqa", "vqacp_v2_test_questions.json", "~aish/vqacp.*reported to be down"),
}


@pytest.fixture(scope="module")
def data(test_data):
    return test_data / "data"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    names = ("hico", "gqa", "cogent", "vqa")
    return {name: getattr(standins, name)(tmp_path_factory.mktemp(name)) for name in names}


@pytest.fixture
def laid_out(originals, tmp_path):
    """Gives a benchmark's folder, which the test may change."""
    return lambda name: shutil.copytree(originals[name], tmp_path / "downloads" / name)


@pytest.fixture(scope="module")
def hico_labels(data):
    lines = (data / "hico" / "hico_list_hoi.txt").read_text().splitlines()[2:]
    return [f"{verb}:{thing}" for _, thing, verb in map(str.split, lines)]


def counts(table):
    return Counter(row.split for row in table.records)


def test_shipped_class_lists_are_the_published_ones(data):
    unseen = read(data / "hico" / "vcl_unseen.json")
    assert {name: sorted(classes) for name, classes in class_lists().items()} == {
        "rare": sorted(read(data / "hico" / "instances_test2015.json")["rare"]),
        "unseen_easy": sorted(unseen["rare_first"]),
        "unseen_hard": sorted(unseen["non_rare_first"]),
    }


@pytest.mark.parametrize(
    ("split", "key", "left", "published"),
    [
        ("systematic-easy", "rare_first", 37_815, 37_820),
        ("systematic-hard", "non_rare_first", 9_521, 9_903),
    ],
)
def test_hico_systematic_splits(data, hico_labels, split, key, left, published):
    table = load_hico(data / "hico", split)
    unseen = {hico_labels[index] for index in read(data / "hico" / "vcl_unseen.json")[key]}
    assert counts(table) == {"train": left, "test": 9_658}
    assert not unseen & {label for row in table.rows("train") for label in row.labels}
    assert len(unseen & {label for row in table.rows("test") for label in row.labels}) == 120
    assert table.labels == hico_labels
    assert re.search(f"train +{left:,} +{published:,}", table.counts())


@pytest.mark.parametrize("level", ["easy", "hard"])
def test_a_systematic_split_drops_each_training_image_with_an_unseen_class(originals, level):
    whole, table = (load_hico(originals["hico"], x) for x in ("original", f"systematic-{level}"))
    unseen = {HICO_LABELS[index] for index in class_lists()[f"unseen_{level}"]}
    assert table.rows("train") == [r for r in whole.rows("train") if unseen.isdisjoint(r.labels)]
    assert 0 < len(table.rows("train")) < len(whole.rows("train"))
    assert table.rows("test") == whole.rows("test")
    assert unseen & {label for row in table.rows("test") for label in row.labels}
    assert table.labels == HICO_LABELS


def test_hicos_first_published_record(data):
    verbs = ("race", "ride", "sit_on", "straddle")
    row = load_hico(data / "hico").records[0]
    assert row.image == str(data / "hico/images/train2015/HICO_train2015_00000001.jpg")
    assert row.labels == row.concepts == tuple(f"{verb}:motorcycle" for verb in verbs)


@pytest.mark.parametrize("concepts", ["class", "verb", "object"])
def test_hico_records(originals, concepts):
    folder = originals["hico"]
    table, content = load_hico(folder, concepts=concepts), loadmat(folder / "anno.mat")
    for half in ("train", "test"):
        names, marks = content[f"list_{half}"], content[f"anno_{half}"].T
        for row, name, values in zip(table.rows(half), names, marks, strict=True):
            assert row.image == str(folder / "images" / f"{half}2015" / name[0][0])
            assert set(row.labels) == {HICO_LABELS[i] for i in range(600) if values[i] == 1}
    verbs = ("verb_1", "verb_2", "verb_3")
    expected = {
        "class": tuple(f"{verb}:thing_0" for verb in verbs),
        "verb": verbs,
        "object": ("thing_0",),
    }
    assert table.records[0].concepts == expected[concepts]
    assert not any(row.concepts for row in table.rows("test"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda mat: mat.pop("list_test"), "not anno.mat, as it has no 'list_test'"),
        (lambda mat: mat.update(anno_test=mat["anno_test"].T), r"\(12, 600\), not \(600, 12\)"),
        (lambda mat: mat.update(list_action=mat["list_action"][:520]), "names 520 classes"),
    ],
)
def test_another_mat_file_is_refused(originals, tmp_path, change, cause):
    content = loadmat(originals["hico"] / "anno.mat")
    change(content)
    savemat(tmp_path / "anno.mat", {k: v for k, v in content.items() if not k.startswith("_")})
    with pytest.raises(InputError, match=f"anno.mat: .*{cause}.*umich-ywchao-hico"):
        load_hico(tmp_path)


def test_gqa_records(laid_out):
    folder = laid_out("gqa")
    entries = read(folder / GQA_TRAIN)
    unbalanced = next(iter(entries.values())) | {"isBalanced": False, "answer": "unbalanced"}
    write(folder / GQA_TRAIN, entries | {"1": unbalanced})
    assert any(key.startswith("0") for key in entries)

    table = load_gqa(folder)
    assert counts(table) == {"train": 16, "val_balanced": 16}
    assert [(row.id, row.image, row.question, row.labels) for row in table.rows("train")] == [
        (key, str(folder / "images" / f"{x['imageId']}.jpg"), x["question"], (x["answer"],))
        for key, x in entries.items()
    ]
    assert table.labels == sorted({entry["answer"] for entry in entries.values()})
    table.require_images()


def test_gqa_records_from_published_entries(data, tmp_path):
    for name, source in {"train": "val", "val": "testdev"}.items():
        path = data / "gqa" / f"{source}_questions_subset.json"
        shutil.copyfile(path, tmp_path / f"{name}_balanced_questions.json")
    table = load_gqa(tmp_path)
    for split, name in {"train": "train", "val_balanced": "val"}.items():
        assert [(r.id, Path(r.image).stem, r.question, *r.labels) for r in table.rows(split)] == [
            (key, x["imageId"], x["question"], x["answer"])
            for key, x in read(tmp_path / f"{name}_balanced_questions.json").items()
            if x["isBalanced"]
        ]


def test_gqa_trains_on_short_questions_and_tests_on_long_ones(originals):
    table = load_gqa(originals["gqa"], max_steps=4)
    assert counts(table) == {"train": 12, "val_balanced": 4}
    for split, path in {"train": originals["gqa"] / GQA_TRAIN, **table.annotations}.items():
        entries = read(path)
        is_short = {len(entries[row.id]["semantic"]) <= 4 for row in table.rows(split)}
        assert is_short == {split == "train"}
    assert re.search("train +12 +711,945", table.counts())
    with pytest.raises(InputError, match=r"val_balanced\S+: no balanced question of over 20 steps"):
        load_gqa(originals["gqa"], max_steps=20)


@pytest.mark.parametrize("source", ["generated", "published"])
def test_cogent_records(laid_out, source, request):
    folder = laid_out("cogent")
    if source == "published":  # Plain CLEVR's files have the same form.
        clevr = request.getfixturevalue("data") / "clevr/CLEVR_v1.0/questions"
        for part in ("trainA", "valA", "valB"):
            path = folder / "questions" / f"CLEVR_{part}_questions.json"
            shutil.copyfile(clevr / f"CLEVR_{part[:-1]}_questions.json", path)
    table = load_cogent(folder)
    for split, part in {"train": "trainA", "valA": "valA", "valB": "valB"}.items():
        entries = read(folder / "questions" / f"CLEVR_{part}_questions.json")["questions"]
        assert [(r.id, Path(r.image), r.question, *r.labels) for r in table.rows(split)] == [
            (
                str(x["question_index"]),
                folder / "images" / part / x["image_filename"],
                x["question"],
                x["answer"],
            )
            for x in entries
        ]
    kinds = ["compare_integer", "count", "compare_attribute", "query_attribute"]
    assert [row.question_type for row in table.records[:4]] == kinds
    assert table.labels == sorted({row.labels[0] for row in table.rows("train")})


def test_vqa_records_from_files_with_the_official_header(data, tmp_path):
    for path in (data / "vqa2" / "official_head").glob("*.json"):
        for part in ("train2014", "val2014"):
            shutil.copyfile(path, tmp_path / path.name.replace("train2014", part))
    table = load_vqa(tmp_path)
    assert counts(table) == {"train": 5, "val2014": 5}
    row = table.records[0]
    assert (row.id, row.question) == ("458752000", "What is this photo taken looking through?")
    assert row.image == str(tmp_path / "train2014" / "COCO_train2014_000000458752.jpg")
    assert row.credit == pytest.approx({"net": 1, "netting": 0.3, "mesh": 0.3})
    assert row.question_type == "other"


def test_vqa_records(laid_out):
    folder = laid_out("vqa")
    content = read(folder / VQA_TRAIN)
    votes = ["hat"] * 7 + ["cap"] * 2 + ["bonnet"]
    content["annotations"][2]["answers"] = [{"answer": vote} for vote in votes]
    write(folder / VQA_TRAIN, content)

    table = load_vqa(folder)
    assert counts(table) == {"train": 12, "val2014": 12}
    for split, part in {"train": "train2014", "val2014": "val2014"}.items():
        entries = read(folder / f"v2_OpenEnded_mscoco_{part}_questions.json")["questions"]
        assert [(row.id, Path(row.image), row.question) for row in table.rows(split)] == [
            (
                str(x["question_id"]),
                folder / part / f"COCO_{part}_000000{x['image_id']}.jpg",
                x["question"],
            )
            for x in entries
        ]
    assert table.records[2].credit == pytest.approx({"hat": 1, "cap": 0.6, "bonnet": 0.3})
    assert [row.question_type for row in table.records[:3]] == ["yes/no", "number", "other"]


def test_vqa_answers_are_the_most_frequent_in_their_usual_spelling(laid_out):
    folder = laid_out("vqa")
    votes = [["t-shirt"] * 10] * 6 + [["two"] * 2 + ["2"] * 6 + ["T shirt"] * 2] * 5 + [["no"] * 10]
    entries = read(folder / VQA_TRAIN)["annotations"]
    for entry, answers in zip(entries, votes, strict=True):
        entry["answers"] = [{"answer": answer} for answer in answers]
    write(folder / VQA_TRAIN, entries[::-1])  # They pair by id, and not by place.

    table = load_vqa(folder, max_answers=2)
    assert table.labels == ["2", "t-shirt"]
    (row,) = [row for row in table.records if row.id == str(entries[6]["question_id"])]
    assert row.credit == pytest.approx({"2": 1, "t-shirt": 0.6})


def test_vqa_cp_mixes_coco_folders_and_carves_a_validation_split(originals):
    folder = originals["vqa"]
    table = load_vqa_cp(folder)
    assert table.splits == ["train", "val", "test"]
    assert {row.id: (row.image, row.question) for row in table.records if row.split != "test"} == {
        str(x["question_id"]): (
            str(folder / x["coco_split"] / f"COCO_{x['coco_split']}_{x['image_id']:012}.jpg"),
            x["question"],
        )
        for x in read(folder / "vqacp_v2_train_questions.json")
    }
    assert {Path(row.image).parent.name for row in table.rows("test")} == {"train2014", "val2014"}
    assert re.search(r"(?s)train +12 +438,183.*test +12 +219,928.*held out", table.counts())


@pytest.mark.parametrize("load", READERS)
def test_validation_rows_are_whole_training_images(originals, load):
    folder = originals[READERS[load][0]]
    whole, parted = load(folder, val_share=0), load(folder, val_share=0.3, seed=1)
    moves = {(a.split, b.split) for a, b in zip(whole.records, parted.records, strict=True)}
    assert {(before, after) for before, after in moves if before != after} == {("train", "val")}
    assert not {r.image for r in parted.rows("train")} & {r.image for r in parted.rows("val")}
    assert parted.records == load(folder, val_share=0.3, seed=1).records


@pytest.mark.parametrize("load", READERS)
def test_files_may_be_gzipped_and_lie_further_down(laid_out, load):
    name, file, _ = READERS[load]
    folder = laid_out(name)
    plain, path = load(folder), folder / file
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    found = load(folder.parent)
    assert [(r.id, r.labels) for r in found.records] == [(r.id, r.labels) for r in plain.records]
    if name != "vqa":
        found.require_images(decode=False)


@pytest.mark.parametrize("load", READERS)
def test_a_missing_or_wrong_file_is_named_with_its_source(laid_out, load):
    name, file, site = READERS[load]
    folder = laid_out(name)
    path = folder / file
    whole = path.read_bytes()
    for content in (whole[: len(whole) // 2], b"", b"<html>Not found</html>", b'{"a": {}}', b"[1]"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{path.name}: .*{site}"):
            load(folder)
    path.unlink()
    with pytest.raises(InputError, match=f"{path.name}: no such file.*{site}"):
        load(folder)
    with pytest.raises(InputError, match=f"elsewhere is not a folder.*{site}"):
        load(folder / "elsewhere")


def test_two_copies_of_a_file_are_not_chosen_between(originals, tmp_path):
    for name in ("old", "new"):
        shutil.copytree(originals["hico"], tmp_path / name)
    with pytest.raises(InputError, match=r"both \S+new.anno.mat and \S+old.anno.mat"):
        load_hico(tmp_path)


def test_a_wrong_entry_is_named(laid_out):
    folder = laid_out("gqa")
    entries = read(folder / GQA_TRAIN)
    key = list(entries)[3]
    del entries[key]["answer"]
    write(folder / GQA_TRAIN, entries)
    with pytest.raises(InputError, match=f"{GQA_TRAIN}: entry {key}: .*`answer`"):
        load_gqa(folder)

    folder = laid_out("vqa")
    first, *others = read(folder / VQA_TRAIN)["annotations"]
    for entries, cause in [
        (others, "only one has the question '{}'"),
        ([first, *others, first], "entry 12 repeats the question_id {}"),
    ]:
        write(folder / VQA_TRAIN, entries)
        with pytest.raises(
            InputError, match=f"{VQA_TRAIN}: .*{cause.format(first['question_id'])}"
        ):
            load_vqa(folder)


def test_a_missing_image_stops_a_full_run_but_not_a_sample(laid_out):
    table = load_hico(laid_out("hico"))
    gone = Path(table.records[0].image)
    gone.unlink()
    with pytest.raises(InputError, match=f"{gone.name}: no such image.*umich-ywchao-hico"):
        table.require_images()
    with pytest.warns(UserWarning, match=gone.name):
        assert table.sample(2).records == (*table.records[1:3], *table.rows("test")[:2])
    shutil.rmtree(gone.parent)
    with pytest.raises(InputError, match="23 more are missing"):
        table.sample(2)


def test_a_sample_converts_only_the_start_of_the_regions(laid_out):
    folder = laid_out("vqa")
    table, path = load_vqa(folder), folder / "trainval_36" / standins.TSV
    images = [int(row.image[-16:-4]) for row in table.records]
    standins.write_regions(path, [*range(70), *images, *range(70, 300)])
    regions = store_regions(folder)
    sample = table.sample(2, regions)
    assert counts(sample) == {"train": 2, "val2014": 2}
    assert all(row.image in regions for row in sample.records)
    assert regions.count < 200

import gzip
import re
import subprocess
import sys
from collections import defaultdict
from statistics import mean

import numpy as np
import pytest
from scipy.io import loadmat, savemat
from sklearn.metrics import average_precision_score

from relvit_keras.datasets.hico import class_lists
from relvit_keras.errors import InputError
from relvit_keras.language.answers import normalize_answer
from relvit_keras.metrics import score_clevr, score_gqa, score_hico, score_vqa
from tests import standins
from tests.standins import read, write

MAT, BOXES = "hico/anno.mat", "hico/instances_test2015.json"
PROTOCOLS = {"official": MAT, "relvit": BOXES, "sklearn": BOXES}
# The annotations, and the keys of a prediction.
QUESTIONS = {
    "gqa": ("gqa/questions1.2/val_balanced_questions.json", "questionId", "prediction"),
    "vqa": ("vqa/v2_mscoco_val2014_annotations.json", "question_id", "answer"),
    "clevr": ("clevr/questions/CLEVR_trainA_questions.json", "question_index", "answer"),
}
# The real annotations that the reference predictions are for.
PUBLISHED = {"gqa": "gqa/val_questions_subset.json", "vqa": "vqa2/annotations_subset.json.gz"}
FEW = 200  # Images of HICO, for scorers written as plain loops.
SOURCES = ["generated", "published"]


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    standins.hico(folder / "hico", test=FEW + 40)
    standins.gqa(folder / "gqa", 300)
    standins.vqa(folder / "vqa", 300)
    standins.cogent(folder / "clevr")
    return folder


@pytest.fixture(scope="module")
def published(test_data):
    return test_data / "data"


@pytest.fixture(scope="module")
def reference(test_data):
    return read(test_data / "reference" / "scores.json")


@pytest.fixture(scope="module")
def few(generated, tmp_path_factory):
    return first_images(generated, tmp_path_factory.mktemp("few"))


@pytest.fixture(scope="module", params=SOURCES)
def few_of_either(request, tmp_path_factory):
    return first_images(request.getfixturevalue(request.param), tmp_path_factory.mktemp("few"))


def first_images(data, folder):
    """Fill a folder with the annotations of HICO's first images, and scores for them."""
    boxes, content = read(data / BOXES), loadmat(data / MAT)
    write(folder / BOXES, boxes | {key: boxes[key][:FEW] for key in ("annotation", "filenames")})
    cut = {"list_action": content["list_action"]}
    for half in ("train", "test"):
        cut[f"anno_{half}"] = content[f"anno_{half}"][:, :FEW]
        cut[f"list_{half}"] = content[f"list_{half}"][:FEW]
    savemat(folder / MAT, cut)
    noise = np.random.default_rng(2).standard_normal((FEW, 600))
    np.save(folder / "scores.npy", (noise + 2 * (cut["anno_test"].T == 1)).round())  # Many tie.
    return folder


def has_a_box(boxes):
    marks = np.zeros((len(boxes["annotation"]), 600), bool)
    for row, entry in zip(marks, boxes["annotation"], strict=True):
        row[entry["hoi"]] = True
    return marks


@pytest.fixture
def score(relvit):
    def run(name, annotations, predictions, *flags, status=0):
        files = "--annotations", annotations, "--predictions", predictions
        return relvit("score", name, *files, *flags, status=status)

    return run


@pytest.fixture
def answered(generated):
    """Gives a benchmark's annotations, and a prediction for each of their questions."""

    def get(name):
        file, key, answer = QUESTIONS[name]
        content = read(generated / file)
        if name != "gqa":
            content = [x[key] for x in content["annotations" if name == "vqa" else "questions"]]
        return generated / file, [{key: each, answer: "no"} for each in content]

    return get


def assert_close(actual, expected, tolerance=1e-6):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_close(actual[key], value, tolerance)
        else:
            assert actual[key] == pytest.approx(value, abs=tolerance), key


def grouped(names, scores):
    pairs = list(zip(map(str, names), scores, strict=True))
    return {name: 100 * mean(x for other, x in pairs if other == name) for name in dict(pairs)}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_hico_matches_the_reference(score, published, reference, tmp_path, protocol):
    positive = has_a_box(read(published / BOXES))
    scores = np.random.RandomState(1).standard_normal((9658, 600)) + 2.5 * positive
    np.save(path := tmp_path / "scores.npy", scores)
    result = score("hico", published / PROTOCOLS[protocol], path, "--protocol", protocol, "--json")
    assert_close(result, reference["hico"][protocol], 0.01)


@pytest.mark.parametrize("name", ["gqa", "vqa"])
def test_questions_match_the_reference(score, published, test_data, reference, name):
    files = published / PUBLISHED[name], test_data / "reference" / f"{name}_predictions.json"
    assert_close(score(name, *files, "--json"), reference[name], 0.01)


def curve(truth, scores):
    """(precision, recall) after each image."""
    points, found, total = [], 0, sum(truth)
    for rank, index in enumerate(sorted(range(len(truth)), key=lambda i: -scores[i]), 1):
        found += truth[index]
        points.append((found / rank, found / total))
    return points


def eleven_points(truth, scores):
    points = curve(truth, scores)
    return mean(max(p for p, recall in points if recall >= tenth / 10) for tenth in range(11))


def trapezoids(truth, scores):
    area, before = 0, None
    for precision, recall in curve(truth, scores):
        if recall == 1:
            return area
        before = before or (precision, 0)
        area += (precision + before[0]) / 2 * (recall - before[1])
        before = precision, recall


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_hico_follows_its_rules_on_tied_scores(few_of_either, protocol):
    few, lists = few_of_either, class_lists()
    subsets = {"map": range(600)}
    for classes, name, others in [
        (lists["rare"], "map_rare", "map_non_rare"),
        (lists["unseen_easy"], "map_unseen_easy", "map_seen_easy"),
        (lists["unseen_hard"], "map_unseen_hard", "map_seen_hard"),
    ]:
        subsets |= {name: classes, others: set(range(600)) - set(classes)}

    def means(area, marks, scores):
        each = {}
        for index in range(600):
            kept = marks[:, index] != 0
            if any(truth := (marks[kept, index] == 1).tolist()):
                each[index] = 100 * area(truth, scores[kept, index].tolist())
        return {name: mean(each[i] for i in part if i in each) for name, part in subsets.items()}

    scores = np.load(few / "scores.npy")
    if protocol == "official":
        marks = loadmat(few / MAT)["anno_test"].T
        expected = means(eleven_points, marks, scores)
        expected["known_object"] = means(eleven_points, marks, scores - 1e3 * np.isnan(marks))
    else:
        boxes = read(few / BOXES)
        rows = [row for row in range(FEW) if row not in boxes["empty"]]
        assert len(rows) < FEW
        area = trapezoids if protocol == "relvit" else average_precision_score
        expected = means(area, np.where(has_a_box(boxes)[rows], 1, -1), scores[rows])
    assert_close(score_hico(few / PROTOCOLS[protocol], scores, protocol, details=True), expected)


def test_hico_takes_minus_two_for_unchecked(few, tmp_path):
    content = {k: v for k, v in loadmat(few / MAT).items() if not k.startswith("_")}
    content["anno_test"] = np.nan_to_num(content["anno_test"], nan=-2)
    savemat(derived := tmp_path / "anno_iccv.mat", content)
    results = [score_hico(path, few / "scores.npy", details=True) for path in (derived, few / MAT)]
    assert_close(*results)


def test_hico_scores_some_images_in_any_order(generated, few):
    scores, ids = np.random.default_rng(3).random((FEW, 600)), read(few / BOXES)["filenames"]
    result = score_hico(generated / BOXES, scores[::-1], ids=ids[::-1])
    assert_close(result, score_hico(few / BOXES, scores))
    with pytest.raises(InputError, match=r"has no entry 'other\.jpg'"):
        score_hico(few / BOXES, scores[:1], ids=["other.jpg"])
    with pytest.raises(InputError, match=f"repeat '{ids[0]}'"):
        score_hico(few / BOXES, scores[:2], ids=ids[:1] * 2)


def test_hico_names_its_protocol(score, few):
    for protocol in ("official", "relvit"):
        printed = score("hico", few / PROTOCOLS[protocol], few / "scores.npy")
        assert f"hico ({protocol} protocol)" in printed
    for protocol, wrong, needs in [
        ("official", BOXES, "anno.mat, from .*umich-ywchao-hico"),
        ("sklearn", MAT, "instances_test2015.json, from .*hicodet"),
    ]:
        printed = score("hico", few / wrong, few / "scores.npy", "--protocol", protocol, status=1)
        assert re.search(f"the {protocol} protocol needs {needs}", printed)


def test_hico_refuses_unusable_scores(score, few, tmp_path):
    scores, path = np.load(few / "scores.npy"), tmp_path / "wrong.npy"
    assert "wrong.npy: No such file" in score("hico", few / BOXES, path, status=1)
    scores[5, 9] = np.nan
    for array, cause in [
        (scores[1:], r"need numbers of shape \(200, 600\).* of shape \(199, 600\)"),
        (scores.T, r"of shape \(600, 200\)"),
        (scores, "row 5, class 9 is nan"),
        (np.array([{}]), "not a whole .npy file of numbers"),
    ]:
        np.save(path, array)
        assert re.search(f"wrong.npy: .*{cause}", score("hico", few / BOXES, path, status=1))


@pytest.mark.parametrize("longer_than", [None, 4])
@pytest.mark.parametrize("source", SOURCES)
def test_gqa_follows_its_rules(score, source, request, tmp_path, longer_than):
    file = "gqa/testdev_questions_subset.json" if source == "published" else QUESTIONS["gqa"][0]
    rng, entries = np.random.default_rng(4), read(request.getfixturevalue(source) / file)
    answers = [entry["answer"] for entry in entries.values()]
    for entry in entries.values():
        entry["isBalanced"] = bool(rng.random() < 0.9)
        entry["guess"] = entry["answer"] if rng.random() < 0.5 else str(rng.choice(answers))
        if rng.random() < 0.1:
            entry["guess"] = entry["guess"].upper()
    rows = [
        x for x in entries.values() if x["isBalanced"] and len(x["semantic"]) > (longer_than or 0)
    ]
    right = [x["guess"] == x["answer"] for x in rows]

    groups = defaultdict(list)
    for x in rows:
        groups[x["groups"]["global"]].append(x)
    assert groups.pop(None)
    chi_square = 0
    for members in groups.values():
        gold, guesses = ([x[key] for x in members] for key in ("answer", "guess"))
        for name in set(gold):
            chi_square += (
                len(gold) * (guesses.count(name) - gold.count(name)) ** 2 / gold.count(name)
            )

    def steps(x):
        texts = [f"{step['operation']}: {step['argument']}" for step in x["semantic"]]
        return len([text for text in texts if not re.search("exist|query: name|choose name", text)])

    structures = [x["types"]["structural"] for x in rows]
    expected = {
        "accuracy": 100 * mean(right),
        "open": None,
        **grouped(["open" if kind == "query" else "binary" for kind in structures], right),
        "distribution": chi_square / sum(map(len, groups.values())) / 100,
        "by_steps": grouped(map(steps, rows), right),
        "by_structural_type": grouped(structures, right),
        "by_semantic_type": grouped([x["types"]["semantic"] for x in rows], right),
        "by_words": grouped([len(x["question"].split()) for x in rows], right),
    }
    predictions = [{"questionId": key, "prediction": x["guess"]} for key, x in entries.items()]
    files = write(tmp_path / "a.json", entries), write(tmp_path / "p.json", predictions[::-1])
    flags = ["--longer-than", longer_than] if longer_than else []
    assert_close(score("gqa", *files, *flags, "--details", "--json"), expected)


@pytest.mark.parametrize("source", SOURCES)
def test_vqa_follows_its_rules(source, request):
    file = PUBLISHED["vqa"] if source == "published" else QUESTIONS["vqa"][0]
    rng, path = np.random.default_rng(5), request.getfixturevalue(source) / file
    entries, predictions, scores = read(path)["annotations"], [], []
    for entry in entries:
        votes = [vote["answer"] for vote in entry["answers"]]
        form = rng.choice(["{}", " {}\n", "The {}.", "{}, maybe"])
        guess = form.format(rng.choice(votes))
        predictions.append({"question_id": entry["question_id"], "answer": guess})
        prepare = str.strip if len(set(votes)) == 1 else normalize_answer
        agrees = [prepare(vote) == prepare(guess) for vote in votes]
        scores.append(mean(min(1, (sum(agrees) - left_out) / 3) for left_out in agrees))
    expected = {
        "accuracy": 100 * mean(scores),
        "by_answer_type": grouped([entry["answer_type"] for entry in entries], scores),
        "by_question_type": grouped([entry["question_type"] for entry in entries], scores),
    }
    assert_close(score_vqa(path, predictions[::-1], details=True), expected)


def test_clevr_follows_its_rules(generated):
    path, predictions = generated / QUESTIONS["clevr"][0], []
    # Each function ends the programs of five questions. The first so many are answered rightly.
    right = {"greater_than": 5, "equal_integer": 0, "less_than": 1, "count": 5, "exist": 2}
    right |= {"equal_size": 3, "query_color": 4, "query_shape": 1}
    for index, entry in enumerate(read(path)["questions"]):
        is_right = index // len(right) < right[entry["program"][-1]["function"]]
        answer = entry["answer"] if is_right else "maybe"
        answer = int(answer) if answer.isdigit() else answer  # A count may be a number.
        predictions.append({"question_index": index, "answer": answer})
    by_type = {"compare_attribute": 60, "compare_integer": 40, "query_attribute": 50}
    expected = {
        "accuracy": 100 * 21 / 40,
        "by_question_type": by_type | {"count": 100, "exist": 40},
        "by_function": {function: 20 * count for function, count in right.items()},
    }
    assert_close(score_clevr(path, predictions[::-1], details=True), expected)


def test_published_clevr_by_question_type(published):
    path = published / "clevr/CLEVR_v1.0/questions/CLEVR_train_questions.json"
    predictions = [{"question_index": index, "answer": "no"} for index in range(40)]
    for entry in predictions:
        if entry["question_index"] in (1, 5, 10):
            entry["answer"] = 0  # Right for the last two. A count may be a number.
    predictions[0]["answer"] = "yes"
    result = score_clevr(path, predictions, details=True)
    by_function = result.pop("by_function")
    assert (by_function["greater_than"], by_function["equal_integer"]) == (100, 0)
    by_type = {
        "compare_attribute": 100,
        "compare_integer": 50,
        "count": 100 * 2 / 9,
        "exist": 100 * 4 / 6,
        "query_attribute": 0,
    }
    assert_close(result, {"accuracy": 100 * 11 / 40, "by_question_type": by_type})


@pytest.mark.parametrize("name", QUESTIONS)
def test_missing_extra_and_repeated_ids_are_reported(score, answered, tmp_path, name):
    (annotations, entries), key = answered(name), QUESTIONS[name][1]
    first, extra = entries[0], entries[0] | {key: 123456789012}
    findings = [
        f"p.json: no prediction for 1 of the ids: '{entries[-1][key]}'",
        f"p.json: more than one prediction for 1 of the ids: '{first[key]}'",
        "p.json: the annotations don't have 1 of the ids: '123456789012'",
    ]
    for predictions, expected, status in [
        (entries[:-1], findings[:1], 1),
        ([*entries, first], findings[1:2], 1),
        ([*entries, extra], findings[2:], 0),
        ([*entries[:-1], first, extra], findings, 1),
    ]:
        printed = score(name, annotations, write(tmp_path / "p.json", predictions), status=status)
        assert [finding for finding in findings if finding in printed] == expected


def test_some_questions_need_only_their_own_predictions(answered):
    path, entries = answered("gqa")
    gold = read(path)
    right = [x for x in entries if x["prediction"] == gold[x["questionId"]]["answer"]]
    assert 0 < len(right) < len(entries)
    assert score_gqa(path, right, ids=[x["questionId"] for x in right])["accuracy"] == 100


def test_ids_and_files_as_other_programs_save_them(answered, tmp_path):
    path, entries = answered("clevr")
    expected, content = score_clevr(path, entries), read(path)
    for kind in (str, float, np.int64):
        changed = [x | {"question_index": kind(x["question_index"])} for x in entries]
        assert score_clevr(path, changed) == expected
    for entry in content["questions"]:
        entry["question_index"] = str(entry["question_index"])
    files = [write(tmp_path / "a.json", content), write(tmp_path / "p.json", entries)]
    for file in files:
        text = "\ufeff" + file.read_text().replace(", ", ",\r\n")
        file.with_suffix(".gz").write_bytes(gzip.compress(text.encode()))
    assert score_clevr(*(file.with_suffix(".gz") for file in files)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"question_index": 0}\n{"question_index": 1}', "not JSON (Extra data: line 2"),
        ('{"0": "yes"}', "not a list of objects with 'question_index' and 'answer'"),
        ('[{"questionId": "0", "prediction": "yes"}]', "entry 0 needs 'question_index' and"),
        ('[{"question_index": 0, "answer": "no"}, "yes"]', "entry 1 needs"),
        ('[{"question_index": 0, "answer": true}]', "entry 0 needs"),
        ('[{"question_index": 0, "answer": NaN}]', "entry 0 needs"),
        ('[{"question_index": 0.5, "answer": "no"}]', "entry 0 needs"),
    ],
)
def test_a_wrong_file_of_predictions_is_named(score, generated, tmp_path, text, cause):
    (path := tmp_path / "p.json").write_text(text)
    assert f"p.json: {cause}" in score("clevr", generated / QUESTIONS["clevr"][0], path, status=1)


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        (
            "vqa",
            "vqa/v2_OpenEnded_mscoco_val2014_questions.json",
            "no list of 'annotations'.*visualqa.org",
        ),
        ("gqa", "gqa/none.json", "No such file.*dorarad/gqa"),
        ("gqa", QUESTIONS["clevr"][0], "entry info: .*dorarad/gqa"),
        ("clevr", QUESTIONS["clevr"][0].replace("train", "test"), "entry 0 has no answer"),
        ("hico", QUESTIONS["clevr"][0], "`annotation`.*hicodet"),
    ],
)
def test_a_wrong_file_of_annotations_is_named(score, generated, tmp_path, name, file, cause):
    printed = score(name, generated / file, write(tmp_path / "p.json", []), status=1)
    assert re.search(f"{file}: .*{cause}", printed)


def test_scoring_loads_no_backend(answered, few, tmp_path):
    code = """
import sys
from relvit_keras.cli.main import main
words = iter(sys.argv[1:])
for name, annotations, predictions in zip(words, words, words):
    assert main(["score", name, "--annotations", annotations, "--predictions", predictions]) == 0
assert not {"keras", "tensorflow", "jax", "torch"} & set(sys.modules)
"""
    words = ["hico", few / MAT, few / "scores.npy"]
    for name in QUESTIONS:
        annotations, entries = answered(name)
        words += [name, annotations, write(tmp_path / f"{name}.json", entries)]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("accuracy") == 3

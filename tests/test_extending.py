"""The examples of `docs/extending.md`, each applied to a copy of the package."""

import json
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

import relvit_keras as rk
from tests.helpers import ROOT, SHORT_FLAGS
from tests.test_architecture import ORDER

PAGE = (ROOT / "docs/extending.md").read_text()
SETTING, HEAD, HEAD_ROW = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
MODULE = '''"""Riddles: an answer counts as right in any letter case."""

from pathlib import Path

from relvit_keras.data.tables.records import Record
from relvit_keras.datasets.benchmark import Benchmark, with_validation
from relvit_keras.datasets.scorer import AnswerScorer, Format, chosen, matched_answers, percent
from relvit_keras.files import read_json

FORMAT = Format(id="riddle", answer="guess", id_type=str)


def load_riddles(folder, val_share=0.1, seed=0):
    folder = Path(folder).absolute()
    rows = [
        Record(folder / row["image"], (row["answer"],), (), split, question=row["question"], id=key)
        for split in ("train", "test")
        for key, row in read_json(folder / f"{split}.json").items()
    ]
    return Benchmark(
        folder,
        with_validation(rows, val_share, seed),
        scorer="riddles",
        annotations={"test": folder / "test.json"},
        published={"train": 1000, "test": 200},
    )


def score_riddles(annotations, predictions, *, details=False, ids=None):
    rows = read_json(Path(annotations))
    keys = chosen(rows, ids, annotations)
    guesses = matched_answers(predictions, FORMAT, keys, rows)
    return {"accuracy": percent([guesses[k].lower() == rows[k]["answer"].lower() for k in keys])}


SCORER = AnswerScorer(score_riddles, FORMAT)
'''
LINE = '"riddles": "relvit_keras.datasets.riddles",\n'
SCRIPT = """
import relvit_keras as rk
from relvit_keras.datasets.riddles import load_riddles

riddles = load_riddles("riddles")
settings = rk.training.Settings(backbone="tiny_cnn", image_size=32, aux="none", epochs=1)
run = rk.train(riddles, "runs/riddles", settings)
print(run.record_benchmark(riddles))
"""
pytestmark = pytest.mark.quick_on("torch")


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(ROOT / "relvit_keras", tmp_path / "relvit_keras")


def insert(path, after, code):
    text = path.read_text()
    assert text.count(after) == 1
    path.write_text(text.replace(after, after + textwrap.indent(code, "    ")))


def python(package, *arguments, status=0):
    """The copy comes first on the path, since it lies in the working directory."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
    assert done.returncode == status, done.stderr[-4000:]
    return done.stderr if status else done.stdout


def test_the_map_has_the_folders_in_their_order():
    section = PAGE.partition("## From a table to a run")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)[1:]
    assert re.findall(r"`(\w+)", " ".join(rows)) == [name for name in ORDER if name[0] != "_"]


@pytest.mark.slow
def test_a_setting_is_one_declaration(package, scenes):
    insert(package / "settings.py", "    # fmt: off\n", SETTING)
    train = "-m", "relvit_keras", "train", scenes, "--out", "run", *SHORT_FLAGS, "--epochs", 1
    assert "must be above 0" in python(package, *train, "--local-temperature", 0, status=1)
    python(package, *train, "--local-temperature", 0.25)
    # A run reads this back from its `RelViT`, and would refuse a model that had another.
    manifest = json.loads((package.parent / "run/run.json").read_text())
    assert manifest["settings"]["local_temperature"] == 0.25
    refusal = python(package, *train, "--resume", status=1)
    assert "began with local_temperature 0.25, not 0.1" in refusal


@pytest.mark.slow
def test_a_head_is_one_class_and_one_line(package, scenes):
    with open(package / "models/heads.py", "a") as file:
        file.write(f"\n\n{HEAD}")
    insert(package / "choices.py", "HEADS = {\n", HEAD_ROW)
    train = "-m", "relvit_keras", "train", scenes, "--out", "run", *SHORT_FLAGS, "--epochs", 1
    python(package, *train, "--aux", "none", "--head", "cosine")
    code = f"""
import relvit_keras as rk
run = rk.load_run("run")
image = {str(scenes.parent / "images/test_0000.png")!r}
scores = lambda labels: {{
    guess["label"]: guess["score"]
    for guess in run.predict(image, top=99, labels=labels)[0]["predictions"]
}}
whole, two = scores(None), scores(["on:box", "above:ball"])
ratio = whole["on:box"] / whole["above:ball"] * two["above:ball"] / two["on:box"]
print(type(run.model.scorer).__name__, len(whole), round(ratio, 4))
"""
    assert python(package, "-c", code).split() == ["CosineHead", "12", "1.0"]


@pytest.mark.slow
def test_a_benchmark_is_one_module_and_one_line(package, question_scenes):
    (package / "datasets/riddles.py").write_text(MODULE)
    insert(package / "datasets/scorer.py", "BENCHMARKS = {\n", LINE)
    (folder := package.with_name("riddles")).mkdir()
    table = rk.data.load_table(question_scenes, val_share=0)
    for split, spell in (("train", str.lower), ("test", str.upper)):
        rows = {
            f"r{row.line}": {
                "image": row.image,
                "question": row.question,
                "answer": spell(row.labels[0]),
            }
            for row in table.rows(split)
        }
        (folder / f"{split}.json").write_text(json.dumps(rows))

    printed = python(package, "-c", SCRIPT)
    predictions = package.parent / "runs/riddles/predictions/test.json"
    right = [
        x["guess"].upper() == rows[x["riddle"]]["answer"]
        for x in json.loads(predictions.read_text())
    ]
    expected = {"accuracy": 100 * sum(right) / len(rows)}
    assert expected["accuracy"] and printed == f"{ {'test': {'rows': len(rows)} | expected} }\n"
    files = "--annotations", folder / "test.json", "--predictions", predictions
    assert (
        json.loads(python(package, "-m", "relvit_keras", "score", "riddles", *files, "--json"))
        == expected
    )

"""`calibrate`, `export` and `verify`."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import recall_score

import relvit_keras as rk
from relvit_keras.runs.verification import verify_server
from relvit_keras.serving import Client
from tests.helpers import BACKEND, QUESTION_FLAGS, train
from tests.serving.checks import assert_same_predictions, assert_serves_as_it_predicts

QUESTIONS = ["Is there a RED circle?", "how many squares", "", "What's left of the zebra?"]
QUESTIONS += ["Is it red? Or blue?", "what colour is the square " * 2, "square"]
pytestmark = pytest.mark.filterwarnings("ignore:.*knows no word")


@pytest.fixture
def run(photo_run, tmp_path):
    return shutil.copytree(photo_run, tmp_path / "actions")


def test_calibrate_stores_what_predict_uses(relvit, run):
    rows = rk.data.load_table(run / "rows.jsonl").rows("val")
    predict = "predict", run, *(row.image for row in rows), "--top", 99
    assert all(x["present"] == [x["predictions"][0]["label"]] for x in relvit(*predict, "--json"))
    report = relvit("calibrate", run, "--recall", 0.9, "--json")
    assert (report["rows"], report["wanted"]["recall"]) == (len(rows), 0.9)

    results, classes = relvit(*predict, "--json"), report["classes"]
    for result in results:
        above = {
            x["label"]
            for x in result["predictions"]
            if x["score"] >= classes[x["label"]]["threshold"]
        }
        assert set(result["present"]) == above
    for label in classes.keys() - report["no_positives"]:
        truth, found = (
            [label in row.labels for row in rows],
            [label in x["present"] for x in results],
        )
        assert 100 * recall_score(truth, found) == classes[label]["recall"]
    assert (
        np.mean([row.labels[0] in x["present"] for row, x in zip(rows, results, strict=True)])
        >= 0.9
    )

    stored = json.loads((run / "thresholds.json").read_text())
    (run / "thresholds.json").write_text(json.dumps(stored | {"model_sha256": "older"}))
    assert "is for an earlier epoch's model" in relvit(*predict)
    assert all(len(x["present"]) == 1 for x in relvit(*predict, "--json"))
    assert "is a fraction" in relvit("calibrate", run, "--precision", 90, status=1)
    assert "not both" in relvit("calibrate", run, "--precision", 1, "--recall", 1, status=1)


@pytest.mark.slow_on("jax", "torch")
def test_a_classifier_from_calibrate_to_verify(relvit, run, server, photos, monkeypatch):
    assert "share one threshold" in relvit("calibrate", run, "--recall", 0.5)
    monkeypatch.chdir(run.parent)
    monkeypatch.setenv("KERAS_BACKEND", BACKEND)  # `export` sets it, for good.
    (run.parent / "savedmodels").symlink_to(server.repository)
    exported = relvit("export", run, "--top", 3, "--json")
    assert exported == {"path": "savedmodels/actions/1", "name": "actions", "version": 1}
    monkeypatch.setenv("KERAS_BACKEND", BACKEND)

    path, loaded = server.repository / "actions/1", rk.load_run(run)
    assert_serves_as_it_predicts(server, loaded, path, photos)
    with Client(server.rest, "actions") as client:
        card, served = client.card(), client.predict(photos)
    assert [x["present"] for x in served] == [x["present"] for x in loaded.predict(photos)]
    assert len({tuple(x["present"]) for x in served}) > 1
    assert card == json.loads((path / "assets.extra/card.json").read_text())
    assert (card["source"]["run"], card["classes"], card["top"]) == ("actions", loaded.labels, 3)
    metrics = json.loads((run / "metrics.json").read_text())
    assert card["scores"]["test"]["map"] == metrics["test"]["map"]

    assert "agrees with the run on 8 rows" in relvit("verify", run, server.rest)
    (run / "thresholds.json").unlink()
    loaded.model.set_weights([np.float32(1.1) * value for value in loaded.model.get_weights()])
    loaded.model.save(run / "model.keras")
    report = relvit("verify", run, server.grpc, *photos, "--json", status=1)
    assert (report["rows"], len(report["problems"])) == (7, 3)
    diverged = [x | {"predictions": [x["predictions"][0] | {"score": np.nan}]} for x in served]
    with monkeypatch.context() as patch:
        patch.setattr(Client, "predict", lambda *_, **__: diverged)
        assert "differ by up to nan" in relvit("verify", run, server.rest, *photos, status=1)
    assert "Servable not found" in relvit("verify", run, server.rest, "--name", "x", status=1)


def test_verify_loads_and_runs_the_model_on_the_cpu(photo_run, monkeypatch):
    class Stop(Exception):
        pass

    @contextmanager
    def device(name):
        scopes.append(name)
        yield
        scopes.pop()

    def noting(function):
        return lambda *arguments: seen.append(list(scopes)) or function(*arguments)

    def stop(*_, **__):
        raise Stop

    scopes, seen, opened = [], [], rk.load_run(photo_run)
    monkeypatch.setattr("keras.device", device)
    monkeypatch.setattr(rk.training.Run, "load_model", noting(rk.training.Run.load_model))
    monkeypatch.setattr(rk.training.Run, "_predicted", noting(rk.training.Run._predicted))
    client = SimpleNamespace(card=lambda: {"source": {}, "classes": opened.labels}, predict=stop)
    with pytest.raises(Stop):
        verify_server(opened, client, [], None)
    assert seen == [["cpu"]] * 2


@pytest.mark.slow_on("torch")
def test_a_routed_mcan_from_inside_rubi_and_relvit(relvit, routed_export, server, photos):
    question_run, path = routed_export.run, routed_export.path
    run = rk.load_run(question_run)
    assert_serves_as_it_predicts(server, run, path, photos, QUESTIONS)
    assert "agrees" in relvit("verify", question_run, server.grpc, "--name", "routed")
    assert "needs no thresholds" in relvit("calibrate", question_run, status=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "inputs"),
    [("mcan", ["question"]), ("lr-capsule", ["layout", "words"])],
)
def test_the_other_question_models(model, inputs, plain_table, server, photos, tmp_path):
    flags = *QUESTION_FLAGS, "--model", model, "--aux", "none"
    run = rk.load_run(train(plain_table, tmp_path / "run", *flags))
    path = run.export(server.repository / model)
    assert_serves_as_it_predicts(server, run, path, photos, QUESTIONS)
    with Client(server.rest, model) as client:
        assert list(client.card()["inputs"]) == ["image_bytes", *inputs]
        assert client.card()["ask"]["inputs"] == ["image_bytes", "question"]
        # Every parser gives these the same layouts.
        expected = run.predict(photos[:2], ["", "square"], top=len(run.labels))
        assert_same_predictions(client.ask(photos[:2], ["", "square"]), expected)

"""An ONNX export in int8: close to the float32 one, or refused."""

import numpy as np
import onnx
import pytest

import relvit_keras as rk
from relvit_keras.files import read_json
from relvit_keras.runs.quantization import Measured
from relvit_keras.serving import onnx as runtime
from tests.helpers import train

INT8 = "--format", "onnx", "--quantize", "int8"


@pytest.fixture(scope="module")
def run(things, siglip, tmp_path_factory):
    return train(things, tmp_path_factory.mktemp("runs") / "run", "--backbone", siglip)


def test_it_scores_as_the_run_does_and_says_so(relvit, run, things, tmp_path, monkeypatch):
    monkeypatch.setattr("relvit_keras.runs.quantization._MOST_LOSS", 10)  # Its weights are random.
    monkeypatch.setattr("relvit_keras.runs.quantization._MOST_TURNED_AWAY", 10)
    monkeypatch.setattr("relvit_keras.runs.quantization._MOST_CHANGED", 25)
    found = relvit("export", run, "--to", tmp_path, *INT8, "--json")["quantization"]
    assert found == read_json(tmp_path / "1/card.json")["quantization"] and found["rows"] == 72
    ops = {node.op_type for node in onnx.load(tmp_path / "1/model.onnx").graph.node}
    assert {"MatMulInteger", "MatMulNBits"} <= ops
    weights = onnx.load(tmp_path / "1/model.onnx").graph.initializer
    head = rk.load_run(run).model.scorer.dense.kernel.numpy()
    assert any(np.array_equal(onnx.numpy_helper.to_array(x), head) for x in weights)

    def scores(model):
        results = relvit("predict", model, things.parent / "images", "--json")
        return np.array(
            [sorted((x["label"], x["score"]) for x in r["predictions"]) for r in results]
        )

    quantized, exact = (scores(model)[..., 1].astype(float) for model in (tmp_path, run))
    assert 0 < np.abs(quantized - exact).mean() < np.abs(exact[::-1] - exact).mean() / 3


def test_one_that_scores_worse_is_not_exported(relvit, run, tmp_path, monkeypatch):
    def ruin(file):
        model = onnx.load(file)
        for weight in (x for x in model.graph.initializer if len(x.dims) == 2 and x.data_type == 1):
            values = np.flip(onnx.numpy_helper.to_array(weight))
            weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
        onnx.save(model, file)

    monkeypatch.setattr(runtime, "quantize", ruin)
    printed = relvit("export", run, "--to", tmp_path / "model", *INT8, status=1)
    assert "nothing was exported: on 72 of the run's rows, the int8 model scores" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("unfamiliar", "best", "fault"),
    [(6.0, [0, 1, 2, 3], "calls 6% unfamiliar"), (2.0, [0, 1, 2, 0], "gives 25% another best")],
)
def test_one_that_scores_as_well_but_replies_otherwise_is_not_exported(
    relvit, run, tmp_path, monkeypatch, unfamiliar, best, fault
):
    found = iter([Measured(90.0, 2.0, np.arange(4)), Measured(90.0, unfamiliar, np.array(best))])
    monkeypatch.setattr("relvit_keras.runs.quantization.measure", lambda *_: next(found))
    assert fault in relvit("export", run, "--to", tmp_path, *INT8, status=1)


def test_what_cannot_be_checked_is_refused_at_once(run, tmp_path):
    run, options = rk.load_run(run), {"format": "onnx", "quantize": "int8"}
    with pytest.raises(rk.InputError, match="quantize is for the format 'onnx'"):
        run.export(tmp_path / "model", quantize="int8")
    with pytest.raises(rk.InputError, match="has any of these labels"):
        run.export(tmp_path / "model", labels=["red", "square"], **options)
    with pytest.raises(rk.InputError, match="is packed"):
        rk.load_run(run.pack(tmp_path / "packed")).export(tmp_path / "model", **options)

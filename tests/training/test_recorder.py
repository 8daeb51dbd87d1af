import json
from contextlib import ExitStack

import keras
import pytest

import relvit_keras as rk
from relvit_keras.training import RunRecorder, Settings, fine_tuning_optimizer
from tests.helpers import random_batch, small_backbone


@pytest.fixture
def model():
    model = rk.models.RelViT(rk.models.InteractionClassifier(small_backbone(), list("abc")), 3)
    model.compile(fine_tuning_optimizer(1.0, 0.01, steps=100), rk.losses.InteractionLoss())
    model(random_batch()[0])
    model.optimizer.build(model.trainable_variables)
    return model


def play(model, recorder, epochs):
    """Feed the recorder these (val_map, val_loss), with the epoch written into the model."""
    recorder.set_model(model)
    recorder.set_params({"steps": 1})
    with ExitStack() as until_the_end:
        recorder._before_fit(model, None, until_the_end)
        recorder.on_train_begin()
        for epoch, (val_map, val_loss) in enumerate(epochs):
            model.stop_training = False
            model.task_model.scorer.dense.bias.assign([epoch] * 3)
            recorder.on_epoch_begin(epoch)
            recorder.on_epoch_end(epoch, {"val_map": val_map, "val_loss": val_loss})
            yield model.stop_training


def test_keeps_the_best_epoch_and_stops_when_patience_ends(model, scenes, tmp_path):
    table, settings = rk.data.load_table(scenes), Settings(epochs=9, patience=2)
    epochs = [(50, 1.0), (70, 0.9), (70, 0.8), (60, 0.1), (70, 0.85)]
    stops = list(play(model, RunRecorder(tmp_path, table, settings), epochs))
    assert stops == [False] * 4 + [True]
    assert rk.load_model(tmp_path / "model.keras").scorer.dense.bias.numpy().tolist() == [2] * 3
    assert not RunRecorder(tmp_path, table, settings, resume=True).epochs


def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(model, scenes, tmp_path):
    table, settings = rk.data.load_table(scenes), Settings(epochs=9)
    with pytest.raises(rk.InputError, match="stopped being finite in epoch 2"):
        list(play(model, RunRecorder(tmp_path, table, settings), [(50, 1), (60, float("nan"))]))
    assert len(json.loads((tmp_path / "history.json").read_text())) == 1
    assert list(RunRecorder(tmp_path, table, settings, resume=True).epochs) == list(range(1, 9))


def test_a_run_that_finished_no_epoch_can_start_over_with_other_settings(model, scenes, tmp_path):
    table = rk.data.load_table(scenes)
    list(play(model, RunRecorder(tmp_path, table, Settings(batch_size=64)), []))
    list(play(model, RunRecorder(tmp_path, table, Settings(batch_size=8), resume=True), [(1, 1)]))
    assert rk.load_run(tmp_path).settings.batch_size == 8


def test_heads_learn_faster_than_the_backbone(model):
    weights = model.trainable_weights
    before = [weight.numpy() for weight in weights]
    model.optimizer.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
    # Adam's first step is its rate, here an eleventh of the peak.
    steps = [11 * (old - new.numpy()).mean() for old, new in zip(before, weights, strict=True)]
    assert steps == pytest.approx([0.01] * 2 + [1.0] * 12, rel=1e-3)

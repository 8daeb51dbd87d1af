"""What a subclass of RelViT can change, and what the wrapper exports."""

import json
import os
import re

import keras
import numpy as np
import pytest
from keras import ops

import relvit_keras as rk
from relvit_keras.losses import InteractionLoss
from relvit_keras.models import InteractionClassifier, RelViT, RUBi
from relvit_keras.models.transformer import Transformer
from relvit_keras.models.wrapping import backbone_that_takes_tokens
from tests.backbones.checkpoints import save_checkpoint
from tests.helpers import (
    BACKEND,
    CLASSES,
    ROOT,
    assert_all_close,
    functional_model,
    random_batch,
    small_backbone,
    to_numpy,
    values,
)
from tests.models.own_models import TakesTensor

INPUTS, LABELS = random_batch()
BACKBONE, TASK_HEAD, HEADS = slice(2), slice(2, 4), slice(4, None)
exports = pytest.mark.skipif(
    BACKEND == "torch" or "fusion_emitters" in os.environ.get("XLA_FLAGS", ""),
    reason="Keras writes no SavedModel from PyTorch, and on JAX TensorFlow needs XLA_FLAGS=''",
)


def relvit(kind=RelViT, rate=1.0, **options):
    keras.utils.set_random_seed(0)
    model = kind(functional_model(small_backbone()), CLASSES, queue_size=1, **options)
    model.compile(keras.optimizers.SGD(rate), InteractionLoss())
    model(INPUTS)
    if options.get("schedule") == "adaptive":
        model._schedule.done.assign(151)  # Past the warm-up.
    return model


def step(model, inputs=INPUTS):
    """The logs, and what SGD subtracted from each weight: at a rate of 1, its gradient."""
    before = values(model.trainable_weights)
    model.reset_metrics()
    logs = model.train_on_batch(inputs, LABELS, return_dict=True)
    after = values(model.trainable_weights)
    return logs, [old - new for old, new in zip(before, after, strict=True)]


def norm(arrays):
    return np.sqrt(sum(np.sum(array**2) for array in arrays))


@keras.saving.register_keras_serializable(package="tests")
class Squares(RelViT):
    def compute_global_loss(self, student_tokens, target_tokens):
        return ops.mean(ops.square(student_tokens))

    def compute_local_loss(self, student_tokens, target_tokens):
        return ops.mean(ops.square(student_tokens - target_tokens))


@pytest.mark.filterwarnings("error:Gradients do not exist")
def test_a_loss_of_ones_own_is_logged_trains_and_is_saved(tmp_path):
    model = relvit(Squares, alpha=0.5)
    backbone = model.task_model.get_layer("backbone")
    # At the first step the queues are empty, and the teacher is the student.
    target, student = (to_numpy(backbone(INPUTS["views"][:, view])) for view in (0, 1))
    logs, found = step(model)
    own = np.mean(student**2), np.mean((student - target) ** 2)
    assert (logs["concept_global_loss"], logs["concept_local_loss"]) == pytest.approx(own, rel=1e-5)
    assert logs["loss"] == pytest.approx(logs["task_loss"] + 0.5 * sum(own), rel=1e-5)

    # The last layer is tanh(... + bias), so the bias's gradient can be written out.
    by_token = 2 * (2 * student - target) * (1 - student**2) / student.size
    _, task = step(relvit(alpha=0))
    np.testing.assert_allclose(found[1] - task[1], 0.5 * by_token.sum(axis=(0, 1, 2)), atol=1e-5)
    assert norm(found[HEADS]) == 0

    model.save(tmp_path / "model.keras")
    loaded = rk.load_model(tmp_path / "model.keras")
    assert type(loaded) is Squares
    assert step(loaded)[0] == pytest.approx(step(model)[0], rel=1e-5)


@keras.saving.register_keras_serializable(package="tests")
class Predicts(RelViT):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.predictor = keras.layers.Dense(6)
        self.predictor.build((None, 6))

    def compute_local_loss(self, student_tokens, target_tokens):
        return ops.mean(ops.square(self.predictor(student_tokens) - target_tokens))


def test_a_layer_of_the_subclass_trains_and_is_saved(tmp_path):
    model = relvit(Predicts, schedule="adaptive")
    assert norm(step(model)[1][-2:]) > 1e-3
    model.save(tmp_path / "model.keras")
    loaded = rk.load_model(tmp_path / "model.keras")
    assert_all_close(values(loaded.predictor.weights), values(model.predictor.weights))


class Twice(RelViT):
    """The second call gets tensors that the wrapper has never seen."""

    def compute_global_loss(self, student_tokens, target_tokens):
        loss = super().compute_global_loss
        return loss(student_tokens, target_tokens) + loss(student_tokens + 0, target_tokens + 0)

    def compute_local_loss(self, student_tokens, target_tokens):
        loss = super().compute_local_loss
        return loss(student_tokens, target_tokens) + loss(student_tokens + 0, target_tokens + 0)


def test_super_uses_each_sources_centre_and_moves_none():
    options = {"mode": "relvit+esvit", "rate": 0.01}
    twice, plain = relvit(Twice, alpha=0.1, **options), relvit(alpha=0.2, **options)
    for seed in range(3):
        inputs, _ = random_batch(seed=seed)
        (found, _), (expected, _) = step(twice, inputs), step(plain, inputs)
        doubled = {n: 2 * x for n, x in expected.items() if n.startswith(("concept", "view"))}
        assert len(doubled) == 4 and found == pytest.approx(expected | doubled, rel=1e-4)
    assert_all_close(values(twice.weights), values(plain.weights), atol=1e-5)
    centres = twice.auxiliary.centers.numpy()
    assert np.abs(centres[:2] - centres[2:]).max() > 1e-4


def test_a_loss_that_is_no_scalar_or_has_no_head_is_refused():
    class ByRow(RelViT):
        def compute_local_loss(self, student_tokens, target_tokens):
            return ops.mean(student_tokens, axis=(1, 2))

    with pytest.raises(rk.InputError, match="compute_local_loss must return a scalar"):
        step(relvit(ByRow))
    with pytest.raises(rk.InputError, match="made without the local loss"):
        relvit(mode="dino").compute_local_loss(*[ops.ones((1, 4, 6))] * 2)


class Tripled(RelViT):
    def compute_loss(self, *args, **kwargs):
        return 3 * super().compute_loss(*args, **kwargs)


class Decayed(RelViT):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        decay = sum(ops.sum(ops.square(weight)) for weight in self.trainable_weights) / 2
        return super().compute_loss(x, y, y_pred, sample_weight, training) + decay


@pytest.fixture(scope="module")
def shares():
    """The task's gradient and the auxiliary losses', from two plain steps of the paper's."""
    (_, task), (_, both) = step(relvit(alpha=0)), step(relvit(alpha=1))
    return task, list(map(np.subtract, both, task))


def joined(task, auxiliary, schedule):
    scale = 0.1 * norm(task[BACKBONE]) / norm(auxiliary[BACKBONE]) if schedule == "adaptive" else 1
    assert schedule == "paper" or scale < 0.5
    held = [scale * gradient for gradient in auxiliary[BACKBONE]] + auxiliary[BACKBONE.stop :]
    return list(map(np.add, task, held))


@pytest.mark.parametrize(
    "schedule",
    ["paper", pytest.param("adaptive", marks=pytest.mark.quick_on("tensorflow", "jax", "torch"))],
)
def test_scaling_the_total_scales_the_whole_gradient(shares, schedule):
    expected = [3 * gradient for gradient in joined(*shares, schedule)]
    assert min(norm(expected[part]) for part in (BACKBONE, TASK_HEAD, HEADS)) > 0.1
    model = relvit(Tripled, alpha=1, schedule=schedule)
    assert_all_close(step(model)[1], expected, atol=1e-4)
    # Though it names no `training`, evaluation reaches it as such, and so needs no views.
    logs = model.evaluate(INPUTS["image"], LABELS, verbose=0, return_dict=True)
    logits = to_numpy(model.task_model(INPUTS["image"]))
    assert logs == {"loss": pytest.approx(3 * float(InteractionLoss()(LABELS, logits)), rel=1e-4)}


@pytest.mark.parametrize("schedule", ["paper", "adaptive"])
def test_an_added_term_counts_as_the_tasks(shares, schedule):
    model = relvit(Decayed, alpha=1, schedule=schedule)
    task = list(map(np.add, shares[0], values(model.trainable_weights)))
    assert_all_close(step(model)[1], joined(task, shares[1], schedule), atol=1e-4)


@pytest.mark.parametrize("name", ["global_loss", "local_loss", "symmetric"])
def test_relvits_switches_point_to_the_override(name):
    for value in (rk.losses.local_loss, "off", 1, None):
        with pytest.raises(rk.InputError, match=f"(?s){name} must be True or False.*override"):
            relvit(**{name: value})
    config = relvit(**{name: np.False_}).get_config()
    assert config[name] is False
    assert RelViT.from_config(config | {name: 1}).get_config()[name] is True  # As a file may hold.


SWITCHES = {
    "binary": rk.losses.AnswerLoss,
    "exclusive": lambda **switch: InteractionClassifier(small_backbone(), ["a", "b"], **switch),
    "load_weights": lambda **switch: rk.backbones.from_preset("tiny_cnn", 8, **switch),
    "prune": lambda **switch: rk.models.LRCapsule(None, ["is"], ["yes", "no"], **switch),
    "return_routing": lambda **switch: rk.layers.LinguisticRoutingCapsule(2, 2, **switch),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_every_other_switch_takes_only_a_boolean(name):
    with pytest.raises(rk.InputError, match=f"{name} must be True or False; got 'off'"):
        SWITCHES[name](**{name: "off"})
    json.dumps(keras.saving.serialize_keras_object(SWITCHES[name](**{name: np.True_})))


def test_the_manuals_subclass_trains_into_a_run(scenes, tmp_path, monkeypatch):
    (code,) = re.findall("```python\n(.*?)```", (ROOT / "docs/relvit.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(code.replace("photos.csv", str(scenes)), {"__name__": "manual"})
    history = json.loads((tmp_path / "runs/cosine/history.json").read_text())
    assert 0 < history[-1]["concept_local_loss"] < 1  # The built-in one is near log(channels).
    run = rk.load_run("runs/cosine")
    assert run.settings.aux == "relvit" and run.evaluate()["test"]["rows"] == 12


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    save_checkpoint("dinov2", folder := tmp_path_factory.mktemp("dinov2"))
    return folder


def test_only_a_subclass_that_can_see_the_batch_needs_pixels(dinov2):
    backbone = rk.backbones.from_preset(dinov2, 32, 1)
    classifier = InteractionClassifier(backbone, list("abc"))
    assert backbone_that_takes_tokens(Squares(classifier, CLASSES)) is backbone
    assert backbone_that_takes_tokens(Tripled(classifier, CLASSES)) is None


def test_the_image_and_both_views_take_one_pass_through_frozen_blocks(dinov2, monkeypatch):
    backbone = rk.backbones.from_preset(dinov2, 32, 1)
    model = Squares(InteractionClassifier(backbone, list("abc")), CLASSES)
    model.compile("sgd", InteractionLoss(), run_eagerly=True, jit_compile=False)
    inputs, _ = random_batch(size=32)
    model.train_on_batch(inputs, LABELS)
    rows, embed = [], Transformer.embed
    monkeypatch.setattr(Transformer, "embed", lambda self, x: rows.append(len(x)) or embed(self, x))
    model.train_on_batch(inputs, LABELS)
    assert rows == [3 * len(LABELS)]


def exported(model, folder):
    """The SavedModel's function. It must hold the task model's variables, and no others."""
    import tensorflow as tf

    model.export(folder, verbose=False)
    task_model = model
    while hasattr(task_model, "task_model"):
        task_model = task_model.task_model
    loaded = tf.saved_model.load(str(folder))
    shapes = sorted(tuple(variable.shape) for variable in loaded.variables)
    assert shapes == sorted(tuple(variable.shape) for variable in task_model.variables)
    stored = tf.train.list_variables(str(folder / "variables/variables"))
    assert {tuple(shape) for _, shape in stored} <= {(), *shapes}
    return lambda inputs: loaded.serve(inputs).numpy()


@exports
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: functional_model(small_backbone()), marks=pytest.mark.slow),
        TakesTensor,
        lambda: InteractionClassifier(small_backbone(), list("abc")),
    ],
    ids=["functional", "subclassed", "classifier"],
)
@pytest.mark.quick_on("tensorflow")
def test_the_export_takes_images_alone(make, tmp_path):
    model = RelViT(make(), CLASSES)
    model.compile("sgd", InteractionLoss())
    model.fit(INPUTS, LABELS, verbose=0)
    model.save(tmp_path / "model.keras")
    images = INPUTS["image"][:3]
    expected = to_numpy(model(images))
    for name, one in (("trained", model), ("reopened", rk.load_model(tmp_path / "model.keras"))):
        np.testing.assert_allclose(exported(one, tmp_path / name)(images), expected, atol=1e-5)


@exports
@pytest.mark.quick_on("tensorflow")
def test_the_export_takes_pixels_after_training_on_tokens(dinov2, tmp_path):
    backbone = rk.backbones.from_preset(dinov2, 32, 1)
    model = RelViT(InteractionClassifier(backbone, list("abc")), CLASSES)
    model.compile("sgd", InteractionLoss())
    images = random_batch(size=32)[0]["image"]
    tokens = to_numpy(backbone._frozen_output(images))
    model.fit(INPUTS | {"image": tokens, "views": np.stack([tokens] * 2, 1)}, LABELS, verbose=0)
    expected = to_numpy(model.task_model(images))
    np.testing.assert_allclose(exported(model, tmp_path)(images), expected, atol=1e-5)


@exports
@pytest.mark.parametrize("guided", [False, True])
def test_rubi_exports_its_question_model(guided, tmp_path):
    backbone = rk.backbones.from_preset("tiny_cnn", 8)
    task_model = rk.models.LRCapsule.from_preset(
        "small", backbone, ["is"], list("abc"), max_words=3
    )
    model = RelViT(RUBi(task_model), CLASSES) if guided else RUBi(task_model)
    inputs = {"image": INPUTS["image"]} | task_model.encoder.encode(["is it"] * 4, [[0, 0]] * 4)
    expected = to_numpy(model(INPUTS | inputs if guided else inputs))
    np.testing.assert_allclose(exported(model, tmp_path)(inputs), expected, atol=1e-5)

import json

import keras
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.losses import InteractionLoss
from relvit_keras.models import InteractionClassifier, RelViT
from tests.helpers import (
    BACKEND,
    CLASSES,
    assert_all_close,
    functional_model,
    python,
    quick_compiler,
    random_batch,
    small_backbone,
    values,
)

INPUTS, LABELS = random_batch()


def relvit(backbone=None, optimizer=None, compile_options=(), **options):
    keras.utils.set_random_seed(0)
    model = RelViT(functional_model(backbone or small_backbone()), CLASSES, momentum=0.9, **options)
    model.compile(
        optimizer or keras.optimizers.SGD(0.1), InteractionLoss(), **dict(compile_options)
    )
    return model


def student_and_teacher(model):
    student = model.auxiliary.student_weights(model.task_model.get_layer("backbone"))
    return map(values, zip(*model.auxiliary.teacher.pairs(student), strict=True))


def fit(model, **options):
    return model.fit(INPUTS, LABELS, batch_size=4, shuffle=False, verbose=0, **options).history


def assert_teacher_averages_a_step(model):
    old_student, old_teacher = student_and_teacher(model)
    fit(model)
    student, teacher = student_and_teacher(model)
    assert all(np.any(new != old) for new, old in zip(student, old_student, strict=True))
    expected = [0.9 * old + 0.1 * new for old, new in zip(old_teacher, student, strict=True)]
    assert_all_close(teacher, expected, atol=1e-6)


LOAD_AND_TRAIN = """
import json, sys
import relvit_keras as rk
model = rk.load_model(sys.argv[1])
from tests.helpers import quick_compiler, random_batch, values
with quick_compiler():
    model.fit(*random_batch(), batch_size=4, shuffle=False, verbose=0)
state = values([*model.weights, model.optimizer.iterations])
print(json.dumps([model.jit_compile, [value.tolist() for value in state]]))
"""


@pytest.fixture(
    scope="module",
    params=[False, pytest.param(True, marks=pytest.mark.slow_on("torch"))],
    ids=["plain", "compiled"],
)
def trained(request):
    """One step in, with batch norm, and with a queue that leaves nothing to chance."""
    keras.utils.set_random_seed(0)
    model = relvit(
        small_backbone(batch_norm=True),
        keras.optimizers.Adam(0.01, epsilon=1e-3),
        {"jit_compile": request.param},
        queue_size=1,
    )
    with quick_compiler():
        fit(model)
        assert model.jit_compile == request.param
        yield model


@pytest.mark.every_backend
def test_teacher_is_the_average_of_the_updated_student(trained):
    # Had a gradient reached it, the teacher would be off this average.
    assert_teacher_averages_a_step(trained)
    teacher = trained.auxiliary.teacher.weights
    # The batch norm's four, the trainable convolution's two, and two heads of four. None frozen.
    assert len(teacher) == 4 + 2 + 8
    assert {id(w) for w in teacher}.isdisjoint(map(id, trained.trainable_weights))
    if BACKEND == "torch":
        assert all(weight.value.grad is None for weight in teacher)


@pytest.mark.quick_on("tensorflow", "torch")
def test_evaluate_and_predict_change_no_state(trained):
    state = [*trained.variables, *trained.optimizer.variables]
    before = values(state)
    logs = trained.evaluate(INPUTS, LABELS, verbose=0, return_dict=True)
    logits = trained.predict({"image": INPUTS["image"]}, verbose=0)
    assert_all_close(values(state), before)
    assert logs == {"loss": pytest.approx(float(InteractionLoss()(LABELS, logits)), rel=1e-5)}
    assert_all_close([logits], [trained.task_model.predict_on_batch(INPUTS["image"])], atol=1e-6)


@pytest.mark.slow
def test_trains_on_in_a_fresh_process(trained, tmp_path):
    trained.save(tmp_path / "model.keras")
    jit, state = json.loads(python("-c", LOAD_AND_TRAIN, tmp_path / "model.keras"))
    fit(trained)
    assert jit == trained.jit_compile
    assert_all_close(state, values([*trained.weights, trained.optimizer.iterations]), atol=1e-5)


def test_teacher_starts_as_a_copy_and_stays_frozen_when_all_is_unfrozen(tmp_path):
    model = relvit()
    model(INPUTS)
    assert_all_close(*student_and_teacher(model))

    model.trainable = False  # TensorFlow skips an assignment that changes nothing.
    model.trainable = True
    model.compile(keras.optimizers.SGD(0.1), InteractionLoss())
    fit(model)
    assert len(model.auxiliary.teacher.weights) == 4 + 8  # Now the frozen convolution too.
    assert_teacher_averages_a_step(model)

    model.save(tmp_path / "model.keras")
    assert_all_close(values(rk.load_model(tmp_path / "model.keras").weights), values(model.weights))


@pytest.mark.quick_on("tensorflow", "torch")
def test_teacher_moves_once_for_each_real_update():
    model = relvit(optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    fit(model, epochs=2)
    student, teacher = student_and_teacher(model)
    fit(model)
    for now, before in zip(student_and_teacher(model), (student, teacher), strict=True):
        assert_all_close(now, before)
    assert_teacher_averages_a_step(model)


@pytest.mark.quick_on("tensorflow", "torch")
def test_accumulated_parts_update_as_their_whole_batch_does():
    outcomes = []
    for parts in (1, 2):
        optimizer = rk.training.fine_tuning_optimizer(0.1, 0.1, steps=9, accumulate=parts)
        for inner in optimizer.optimizers:
            inner._learning_rate = keras.optimizers.schedules.CosineDecay(0.01, 1, alpha=1)
        model = relvit(optimizer=optimizer, alpha=0)  # The centres move with each part.
        model.fit(INPUTS, LABELS, batch_size=4 // parts, epochs=2, shuffle=False, verbose=0)
        outcomes.append([value for side in student_and_teacher(model) for value in side])
    assert_all_close(*outcomes, atol=1e-5)


def test_the_centres_move_as_far_in_an_update_of_several_parts():
    centres = []
    for parts in (None, 3):
        optimizer = keras.optimizers.SGD(0.0, gradient_accumulation_steps=parts)
        model = relvit(optimizer=optimizer, mode="dino")
        model.fit(INPUTS, LABELS, batch_size=4, epochs=parts or 1, shuffle=False, verbose=0)
        centres.append(values([model.auxiliary.centers]))
    assert np.abs(centres[0]).max() > 1e-3
    assert_all_close(*centres, atol=1e-6)


def test_auxiliary_losses_reach_the_backbone_but_not_the_task_head():
    updated = []
    for alpha in (0.0, 1.0):
        keras.utils.set_random_seed(0)
        model = relvit(alpha=alpha)
        fit(model)
        updated.append(values(model.task_model.trainable_weights))
    same = [np.allclose(left, right, atol=1e-7) for left, right in zip(*updated, strict=True)]
    assert same == [False, False, True, True]


def test_steps_per_execution_changes_nothing():
    inputs, labels = random_batch(rows=12)
    outcomes = []
    for steps in (1, 2):
        model = relvit(compile_options={"steps_per_execution": steps}, seed=0)
        model.fit(inputs, labels, batch_size=4, epochs=2, shuffle=False, verbose=0)
        loss = model.evaluate(inputs, labels, batch_size=4, verbose=0)
        outcomes.append([*values(model.weights), loss, model.predict(inputs, 4, verbose=0)])
    assert_all_close(*outcomes, atol=1e-5)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_follows_float32(policy):
    histories = []
    for dtype in ("float32", policy):
        keras.utils.set_random_seed(0)
        backbone = rk.backbones.Backbone(
            small_backbone(dtype=dtype), std=[1 / 255] * 3, dtype=dtype
        )
        model = RelViT(InteractionClassifier(backbone, list("abc")), CLASSES, queue_size=1)
        model.compile(rk.training.fine_tuning_optimizer(1e-3, 1e-4, 10), InteractionLoss())
        if dtype == "mixed_float16":
            assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        histories.append(fit(model, epochs=2))

    assert histories[1] != histories[0]
    for name, figures in histories[0].items():
        assert histories[1][name] == pytest.approx(figures, rel=0.1)
    assert {weight.dtype for weight in model.weights} <= {"float32", "int32", "int64"}


def test_keras_callbacks_and_metrics_work(tmp_path):
    model = relvit(compile_options={"metrics": [rk.metrics.MeanAveragePrecision(CLASSES)]})
    callbacks = [
        keras.callbacks.EarlyStopping("val_map", min_delta=100, patience=1),
        keras.callbacks.ModelCheckpoint(str(tmp_path / "last.weights.h5"), save_weights_only=True),
    ]
    validation = {"image": INPUTS["image"]}, LABELS
    history = fit(model, epochs=5, validation_data=validation, callbacks=callbacks)
    assert len(history["loss"]) == 2
    assert sorted(name for name in history if name.startswith("val_")) == ["val_loss", "val_map"]

    fresh = relvit()
    fresh(INPUTS)
    fresh.load_weights(tmp_path / "last.weights.h5", skip_mismatch=False)
    assert_all_close(values(fresh.weights), values(model.weights))


def test_trains_after_evaluating_with_views_of_another_size():
    model = RelViT(InteractionClassifier(small_backbone(size=None), list("abc")), CLASSES)
    model.compile("sgd", InteractionLoss())
    images = random_batch(size=16)[0]["image"]
    model.evaluate({"image": images}, LABELS, verbose=0)
    model.fit(INPUTS | {"image": images}, LABELS, verbose=0)
    assert tuple(model.auxiliary.dictionary.slots.shape[1:]) == (4, 6)
    assert model.auxiliary.dictionary.writes.numpy().tolist() == [2, 1, 1]


@pytest.mark.quick_on("tensorflow")
@pytest.mark.skipif(BACKEND != "tensorflow", reason="only it builds a model inside a compiled step")
def test_a_compiled_model_can_predict_first():
    model = relvit(compile_options={"jit_compile": True})
    assert model.predict(INPUTS["image"], verbose=0).shape == (4, CLASSES)
    assert_teacher_averages_a_step(model)


def test_says_what_is_wrong():
    with pytest.raises(ValueError, match="a training batch needs 'concepts' of shape"):
        relvit().fit({key: INPUTS[key] for key in ("image", "views")}, LABELS, verbose=0)
    with pytest.raises(ValueError, match="mode must be one of none, dino, esvit, relvit"):
        relvit(mode="RelViT")
    frozen = small_backbone()
    frozen.trainable = False
    with pytest.raises(ValueError, match="wholly frozen"):
        relvit(frozen)
    assert list(fit(relvit(frozen, mode="none"))) == ["loss"]

"""What a CPU can tell of how a step would run on a GPU. Each check also meets a planted fault."""

from collections import Counter
from functools import cache

import keras
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras import backend
from relvit_keras.backend import base
from relvit_keras.data.cache import batch_size
from relvit_keras.layers import belief
from relvit_keras.models import wrapping
from relvit_keras.training import Settings, recorder
from tests.serving import models

ROWS = len(models.QUESTIONS)
# Each model, with RelViT's arguments and the dtype policy. Together they use every layer and loss.
STEPS = {
    "dinov2": ({"projection": "dictionary", "view_loss": True}, "mixed_bfloat16"),
    "lr-capsule": ({"schedule": "adaptive", "dictionary_dtype": "float16"}, "float32"),
    "pvt": ({"mode": "relvit+esvit", "symmetric": True}, "mixed_float16"),
    "vit": ({"projection": "dictionary"}, "float32"),
    "siglip": ({"mode": "none"}, "mixed_bfloat16"),
    "swin": ({}, "float32"),
    "resnet": ({}, "mixed_bfloat16"),
    "lr-mcan": ({}, "mixed_bfloat16"),
    "bert": ({"mode": "none"}, "float32"),
    "regions": ({"mode": "none"}, "mixed_bfloat16"),
}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (n > 0)) for n, name in enumerate(STEPS)]


def step_of(name, folder):
    """A compiled and built model, and a batch for it with the views as bytes."""
    options, policy = STEPS[name]
    keras.config.set_dtype_policy(policy)
    try:
        task_model = models.MAKERS[name](folder)
    finally:
        keras.config.set_dtype_policy("float32")
    photos = np.zeros((ROWS, models.SIZE, models.SIZE, 3), np.uint8)
    inputs = models.inputs_of(task_model, photos)
    inputs |= {"views": np.stack([photos] * 2, axis=1), "concepts": np.zeros((ROWS, 1), np.int32)}
    answers = hasattr(task_model, "encoder")
    model = rk.models.RelViT(rk.models.RUBi(task_model) if answers else task_model, 3, **options)
    return compiled(model, answers, (inputs, np.eye(4, dtype=np.float32)[np.arange(ROWS) % 4]))


def planted(fault):
    """A small model whose step calls `fault` on its features."""
    layers = [
        keras.Input((8, 8, 3)),
        keras.layers.Dense(2),
        keras.layers.Lambda(fault, lambda x: x),
    ]
    classifier = rk.models.InteractionClassifier(keras.Sequential(layers), models.LABELS)
    return compiled(classifier, False, (np.ones((4, 8, 8, 3), np.float32), np.eye(4, dtype="f")))


def compiled(model, answers, batch):
    loss = rk.losses.AnswerLoss() if answers else rk.losses.InteractionLoss()
    metric = rk.metrics.AnswerAccuracy() if answers else rk.metrics.MeanAveragePrecision(4)
    model.compile(rk.training.fine_tuning_optimizer(1e-3, 1e-4, 100), loss, metrics=[metric])
    model._symbolic_build(data_batch=batch)
    return model, batch


@cache
def kernels_of(op):
    from tensorflow.python.framework import kernels

    return kernels.get_registered_kernels_for_op(op).kernel


def ops_lacking_a_kernel(model, batch):
    """As (device, op). TensorFlow keeps int32 and bool on the host, for the sake of shapes."""
    import tensorflow as tf

    tf.function(tf.sin, jit_compile=True)(0.0)  # XLA registers its kernels on first use.
    for_shapes = {tf.int32.as_datatype_enum, tf.bool.as_datatype_enum}

    def suits(kernel, node):
        return all(
            set(node.attr[rule.name].list.type or [node.attr[rule.name].type])
            <= {0, *rule.allowed_values.list.type}
            for rule in kernel.constraint
        )

    def has(node, *devices):
        return any(x.device_type in devices and suits(x, node) for x in kernels_of(node.op))

    def nodes(jit):
        traced = tf.function(model.train_step, jit_compile=jit).get_concrete_function(batch)
        graph = traced.graph.as_graph_def()
        inner = (node for part in graph.library.function for node in part.node_def)
        return [node for node in (*graph.node, *inner) if node.op != "Placeholder"]

    lacking = {("XLA", node.op) for node in nodes(jit=True) if not has(node, "XLA_GPU_JIT")}
    computing = (node for node in nodes(jit=False) if node.attr["T"].type not in for_shapes)
    return lacking | {("GPU", node.op) for node in computing if not has(node, "GPU", "DEFAULT")}


@pytest.mark.quick_on("tensorflow")
@pytest.mark.parametrize("name", NAMES)
def test_every_op_has_a_gpu_kernel_and_an_xla_one(name, tmp_path):
    assert not ops_lacking_a_kernel(*step_of(name, tmp_path))


@pytest.mark.quick_on("tensorflow")
def test_an_op_for_the_cpu_alone_is_found():
    import tensorflow as tf

    def fault(x):
        return x + tf.strings.to_number(tf.strings.as_string(tf.stop_gradient(x)))

    lacking = ops_lacking_a_kernel(*planted(fault))
    assert {("GPU", "AsString"), ("XLA", "AsString")} <= lacking


def lowered_for_cuda(model, batch):
    import jax

    kinds = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = tuple([x.value for x in kind] for kind in (*kinds, model.metrics_variables))
    return jax.export.export(jax.jit(model.train_step), platforms=["cuda"])(state, batch)


@pytest.mark.quick_on("jax")
@pytest.mark.parametrize("name", NAMES)
def test_the_step_lowers_for_cuda(name, tmp_path):
    assert lowered_for_cuda(*step_of(name, tmp_path)).platforms == ("cuda",)


@pytest.mark.quick_on("jax")
def test_a_primitive_for_the_cpu_alone_is_found():
    import jax

    def fault(x):
        return x + jax.scipy.linalg.schur(jax.lax.stop_gradient(x[0, :2, 0]))[0][0, 0]

    with pytest.raises(NotImplementedError, match="cuda"):
        lowered_for_cuda(*planted(fault))


@pytest.mark.quick_on("jax")
def test_cudnn_is_not_asked_for_attention_that_it_cannot_train(tmp_path, monkeypatch):
    import jax

    asked, attention = [], jax.nn.dot_product_attention

    def noting(*tensors, implementation, **options):
        asked.append(implementation)
        return attention(*tensors, **options)

    monkeypatch.setattr("keras.src.backend.jax.nn._can_use_flash_attention", lambda *_: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", noting)
    backbone = models.MAKERS["vit"](tmp_path).backbone
    asked.clear()
    jax.eval_shape(backbone, np.zeros((1, models.SIZE, models.SIZE, 3), np.float32))
    assert set(asked) == {"xla"}
    jax.eval_shape(keras.layers.MultiHeadAttention(1, 2), *[np.zeros((1, 3, 2), np.float32)] * 2)
    assert "cudnn" in asked


def ops_in_a_step(model, batch):
    """Views launch no kernel, and are left out."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__
            counts[name] += name == "lift_fresh" or not op.is_view
            return op(*args, **kwargs or {})

    counts, batch = Counter(), keras.tree.map_structure(keras.ops.convert_to_tensor, batch)
    model.train_step(batch)
    with Counting():
        model.train_step(batch)
    return counts


# The most ops in a step, copies of a Python number to the device, and reads from the device. The
# reads are Keras's own: of its schedule, its seeds, and each word of a recurrent layer.
BOUNDS = {"vit": (1300, 70, 4), "pvt": (5400, 70, 6), "lr-mcan": (3600, 75, 70)}


def over_bounds(name, counts):
    found = {"ops": counts.total(), "copies": counts["lift_fresh"]}
    found["reads"] = counts["_local_scalar_dense"]
    return {
        kind: n for (kind, n), most in zip(found.items(), BOUNDS[name], strict=True) if n > most
    }


@pytest.mark.quick_on("torch")
@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize("name", BOUNDS)
def test_a_step_takes_few_ops_copies_and_reads(name, tmp_path):
    assert not over_bounds(name, ops_in_a_step(*step_of(name, tmp_path)))


@pytest.mark.quick_on("torch")
def test_an_update_of_one_weight_at_a_time_is_found(tmp_path, monkeypatch):
    class Own(keras.optimizers.Adam):  # Keras batches the updates only of its very own class.
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, float(learning_rate))

    monkeypatch.setattr(keras.optimizers, "Adam", Own)
    assert len(over_bounds("vit", ops_in_a_step(*step_of("vit", tmp_path)))) == 3


@pytest.mark.quick_on("torch")
@pytest.mark.filterwarnings("error")
def test_belief_propagation_reverses_axes_with_no_warning(monkeypatch, request):
    import torch

    torch.set_warn_always(True)  # Else it warns only once in a process.
    request.addfinalizer(lambda: torch.set_warn_always(False))
    unary, pairwise = keras.ops.zeros((1, 3, 2)), keras.ops.zeros((1, 3, 3))
    belief.propagate(unary, pairwise, 1)
    monkeypatch.setattr(belief, "_reversed", lambda x, _: keras.ops.transpose(x))
    with pytest.raises(UserWarning, match=r"x\.T"):
        belief.propagate(unary, pairwise, 1)


@pytest.mark.quick_on("torch")
@pytest.mark.parametrize("is_watched", [False, True])
def test_no_step_waits_for_its_loss_unless_a_callback_reads_it(
    scenes, tmp_path, monkeypatch, is_watched
):
    kinds, seen = set(), []
    note = recorder.RunRecorder.on_train_batch_end

    def noting(self, batch, logs):
        kinds.add(type(logs["loss"]))
        note(self, batch, logs)

    monkeypatch.setattr(recorder.RunRecorder, "on_train_batch_end", noting)
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    settings = Settings(backbone="tiny_cnn", image_size=16, epochs=1)
    run = rk.train(scenes, tmp_path, settings, callbacks=[watch] * is_watched)
    assert (kinds == {float}) == is_watched
    assert not is_watched or run.folder.read_history()[-1]["loss"] == seen[-1]["loss"]


@pytest.mark.quick_on("torch")
@pytest.mark.parametrize(
    ("generation", "given", "dtype"),
    [(8, None, "mixed_bfloat16"), (8, "float32", "float32"), (7, None, "float32")],
)
def test_a_gpu_with_bfloat16_trains_in_it_on_bytes(
    scenes, tmp_path, monkeypatch, generation, given, dtype
):
    fit, pixels = base.CommonModel.fit, []

    def noting(model, batches, **options):
        pixels.append(batches.element_spec[0]["views"].dtype.name)
        return fit(model, batches, **options)

    monkeypatch.setattr(base.CommonModel, "fit", noting)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setattr(backend.devices, "gpu_generation", lambda: generation)
    settings = Settings(backbone="tiny_cnn", image_size=16, epochs=1, aux="relvit", dtype=given)
    run = rk.train(scenes, tmp_path, settings)
    assert run.settings.dtype == run.load_model().dtype_policy.name == dtype
    assert pixels == ["uint8"]


@pytest.mark.quick_on("torch")
def test_a_step_on_floats_is_found(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(wrapping, "takes_bytes", lambda _: False)
    with pytest.raises(AssertionError, match="float32"):
        test_a_gpu_with_bfloat16_trains_in_it_on_bytes(
            scenes, tmp_path, monkeypatch, 7, None, "float32"
        )


def test_a_gpu_stores_larger_batches_and_keeps_float32_if_tf32_is_off(monkeypatch):
    monkeypatch.setattr(backend.devices, "gpu_generation", lambda: 0)
    on_a_cpu = batch_size()
    monkeypatch.setattr(backend.devices, "gpu_generation", lambda: 8)
    assert batch_size() > on_a_cpu
    for value, expected in {"1": True, "0": False}.items():
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
        assert backend.devices.is_faster_in_bfloat16() == expected


@pytest.mark.quick_on("tensorflow", "torch")
def test_a_text_encoder_hides_the_card_from_tensorflow_on_another_backend(monkeypatch, tmp_path):
    import tensorflow as tf

    hidden = []
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *given: hidden.append(given))
    with pytest.raises(rk.InputError):
        rk.backbones.text_encoder(tmp_path / "missing")
    assert hidden == [([], "GPU")] * (keras.backend.backend() != "tensorflow")


@pytest.mark.quick_on("tensorflow")
@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize(
    "name", [*(pytest.param(x, marks=pytest.mark.slow) for x in ("lr-mcan", "dinov2")), "pvt", None]
)
def test_each_softmax_is_in_float32(name, tmp_path):
    import tensorflow as tf

    half = planted(
        lambda x: keras.ops.cast(keras.ops.softmax(keras.ops.cast(x, "float16")), "float32")
    )
    model, (inputs, _) = step_of(name, tmp_path) if name else half
    graph = tf.function(model).get_concrete_function(inputs).graph
    dtypes = {op.outputs[0].dtype.name for op in graph.get_operations() if op.type == "Softmax"}
    assert dtypes == {"float32" if name else "float16"}

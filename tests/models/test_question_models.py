from itertools import compress

import keras
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.losses import AnswerLoss
from relvit_keras.models import MCAN, LRCapsule, RelViT, RoutedMCAN, RUBi
from tests.helpers import BACKEND, assert_all_close, random_batch, small_backbone, to_numpy, values

QUESTIONS = ["is the ball red", "why", "", "is it a new word"]
HEADS = [[0, 2, 0, 0], [0], [], [0, 0, 4, 4, 0]]
VOCABULARY, ANSWERS = ["ball", "is", "it", "red", "the", "why"], ["no", "red", "yes"]
IMAGES, TARGETS = random_batch()
_MCAN = {"width": 8, "heads": 2, "num_blocks": 1, "feed_forward_units": 8, "pooled_units": 8}
# Smaller than the presets: compiling takes most of each test's time.
TINY = {
    LRCapsule: {"num_layers": 2, "num_capsules": 2, "iterations": 1},
    MCAN: _MCAN,
    RoutedMCAN: _MCAN | {"num_layers": 1, "num_capsules": 4, "iterations": 1},
}
every_model = pytest.mark.parametrize("kind", TINY, ids=lambda kind: kind.__name__)


def tiny(kind, backbone=None, **options):
    keras.utils.set_random_seed(0)
    options = TINY[kind] | {"max_words": 5} | options
    return kind.from_preset("small", backbone or small_backbone(), VOCABULARY, ANSWERS, **options)


def batch(model, **visual):
    return (visual or {"image": IMAGES["image"]}) | model.encoder.encode(QUESTIONS, HEADS)


@pytest.mark.parametrize(
    ("kind", "features"),
    [
        (LRCapsule, (14, 14, 1024)),
        pytest.param(MCAN, (36, 2048), marks=pytest.mark.slow),
        (RoutedMCAN, (36, 2048)),
    ],
    ids=["LRCapsule", "MCAN", "RoutedMCAN"],
)
def test_trains_and_saves_at_the_papers_size(kind, features, tmp_path):
    keras.utils.set_random_seed(0)
    model = kind(None, VOCABULARY, ANSWERS)
    x = batch(model, features=np.random.default_rng(0).random((4, *features), "float32"))
    model.build({key: value.shape for key, value in x.items()})
    before = values(model.trainable_weights)
    model.compile(keras.optimizers.SGD(0.01), AnswerLoss(), jit_compile=BACKEND != "torch")
    history = model.fit(x, TARGETS, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert model.jit_compile == (BACKEND != "torch")
    after = values(model.trainable_weights)
    assert all(np.isfinite(value).all() for value in after)
    unchanged = [
        weight.path
        for weight, old, new in zip(model.trainable_weights, before, after, strict=True)
        if weight.name != "bias" and (old == new).all()
    ]
    assert not unchanged

    model.save(tmp_path / "model.keras")
    loaded = rk.load_model(tmp_path / "model.keras")
    assert (loaded.encoder, loaded.labels) == (model.encoder, ANSWERS)
    assert_all_close(values(loaded.weights), values(model.weights))
    assert loaded.get_config() == model.get_config()


@pytest.mark.quick_on("tensorflow")
@pytest.mark.skipif(BACKEND != "tensorflow", reason="only there does cuDNN switch XLA off")
@every_model
def test_a_gpu_would_not_switch_xla_off(kind, monkeypatch):
    monkeypatch.setattr(keras.src.backend, "cudnn_ok", lambda *_, **__: True)
    assert not keras.layers.GRU(2).supports_jit
    model = RelViT(RUBi(tiny(kind, rk.backbones.from_preset("tiny_cnn", 16))), 3)
    assert all(layer.supports_jit for layer in model._flatten_layers())


@every_model
def test_padding_and_other_questions_change_no_prediction(kind):
    short, long = tiny(kind), tiny(kind, max_words=9)
    expected = to_numpy(short(batch(short)))
    x = batch(long)
    long.build({key: value.shape for key, value in x.items()})
    long.set_weights(short.get_weights())
    assert_all_close(to_numpy(long(x)), expected, atol=1e-5)
    reversed_batch = {key: value[[3, 1, 1, 2]] for key, value in x.items()}
    assert_all_close(to_numpy(long(reversed_batch)), expected[[3, 1, 1, 2]], atol=1e-5)

    features = to_numpy(long.backbone(x.pop("image")))
    assert_all_close(to_numpy(long(x | {"features": features})), expected, atol=1e-5)
    if kind is not MCAN:
        apart = np.where(x["layout"] < 0, -1, np.arange(9, dtype="int32"))
        assert not np.allclose(
            to_numpy(long(x | {"features": features, "layout": apart})), expected
        )


@pytest.mark.parametrize("kind", [MCAN, RoutedMCAN], ids=lambda kind: kind.__name__)
def test_regions_of_zeros_are_padding(kind):
    model, regions = tiny(kind), np.random.default_rng(0).random((4, 3, 6), "float32")
    padded = np.pad(regions, [(0, 0), (0, 2), (0, 0)])
    expected = to_numpy(model(batch(model, features=regions)))
    assert_all_close(to_numpy(model(batch(model, features=padded))), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "dtype", "rubi"),
    [
        (LRCapsule, "mixed_float16", False),
        (MCAN, "float32", True),
        (RoutedMCAN, "mixed_bfloat16", True),
    ],
    ids=["LRCapsule", "MCAN", "RoutedMCAN"],
)
def test_trains_inside_relvit_and_loads(kind, dtype, rubi, tmp_path):
    keras.utils.set_random_seed(0)  # The backbone is made before `tiny` seeds.
    task = tiny(kind, small_backbone(dtype=dtype), dtype=dtype)
    model = RelViT(RUBi(task) if rubi else task, num_concepts=3)
    # Unclipped, the first step can be so large that six do not undo it.
    model.compile(keras.optimizers.SGD(0.2, clipnorm=1.0), AnswerLoss(), auto_scale_loss=False)
    x = batch(task, **IMAGES)
    history = model.fit(x, TARGETS, epochs=6, verbose=0).history
    assert history["task_loss"][-1] < history["task_loss"][0]
    assert 0 < history["concept_local_loss"][-1] < np.inf

    model.save(tmp_path / "model.keras")
    logits = to_numpy(rk.load_model(tmp_path / "model.keras")(x))
    assert logits.dtype == "float32"
    assert_all_close(logits, to_numpy(task(batch(task))), atol=1e-6)


@every_model
def test_all_but_the_backbone_train_at_the_heads_rate(kind):
    model = RUBi(tiny(kind, rk.backbones.from_preset("tiny_cnn", 16)))
    assert model.built
    model.compile(optimizer := rk.training.fine_tuning_optimizer(1.0, 0.1, steps=9))
    optimizer.build(model.trainable_weights)
    slow = compress(model.trainable_weights, optimizer.in_backbone)
    assert set(map(id, slow)) == set(map(id, model.backbone.trainable_weights))


def test_rubi_masks_the_loss_in_training_alone():
    task = tiny(MCAN, dropout=0)
    model, x, loss = RUBi(task), batch(task), AnswerLoss()
    logits = to_numpy(model(x))
    assert_all_close(logits, to_numpy(task(x)))
    bias = to_numpy(task.reader(x["question"])[1])
    for index, layer in enumerate(model.branch):
        bias = bias @ layer.kernel.numpy() + layer.bias.numpy()
        bias = np.maximum(bias, 0) if index < 2 else bias
    masked = loss(TARGETS, logits / (1 + np.exp(-bias)))
    expected = float(masked + loss(TARGETS, model.question_only(bias)))

    # With no path from the reader to the logits, only the branch could still move it.
    model.compile(keras.optimizers.SGD(0.1), loss)
    assert model.evaluate(x, TARGETS, verbose=0) == pytest.approx(float(loss(TARGETS, logits)))
    assert model.train_on_batch(x, TARGETS) == pytest.approx(expected, rel=1e-5)
    task.logits.kernel.assign(np.zeros(task.logits.kernel.shape))
    reader, branch = values(task.reader.weights), values(model.branch[0].weights)
    model.train_on_batch(x, TARGETS)
    assert_all_close(values(task.reader.weights), reader)
    assert np.any(values(model.branch[0].weights)[0] != branch[0])


def test_word_vectors_start_their_words_alone():
    model = tiny(MCAN, embedding_dim=2)
    model.set_word_vectors({"is": [7, 8], "absent": [0, 0]})
    table = model.reader.embedding.embeddings.numpy()
    assert [row for row, vector in enumerate(table) if vector.tolist() == [7, 8]] == [3]
    with pytest.raises(rk.InputError, match="'is' has 3 numbers, but embedding_dim is 2"):
        model.set_word_vectors({"is": [1, 2, 3]})


def test_a_batch_that_lacks_a_key_is_refused():
    model = tiny(LRCapsule)
    with pytest.raises(ValueError, match=r"needs \['layout'\]"):
        model({key: value for key, value in batch(model).items() if key != "layout"})

"""A transformer that runs in parts, against the same one run whole."""

import keras
import keras_hub
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras import backend
from relvit_keras.backend import cpu_forms
from relvit_keras.models.backbone import Backbone, FrozenBlocks
from relvit_keras.models.transformer import as_transformer
from tests.helpers import assert_all_close, random_batch, to_numpy, values


class Opaque(keras.Model):
    """Hides the family, so that the model runs whole."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, images):
        return self.inner({"images": images})


def dinov2(**options):
    keras.utils.set_random_seed(0)
    shapes = {"image_shape": (8, 8, 3), "position_embedding_shape": (8, 8, 3)}
    model = keras_hub.models.DINOV2Backbone(
        4, 2, 8, 2, 16, use_mask_token=False, **shapes | options
    )
    rng = np.random.default_rng(0)
    model.set_weights([w + 0.2 * rng.normal(size=w.shape) for w in model.get_weights()])
    model.embeddings.trainable = model.encoder.layers[0].trainable = False
    return model


def test_a_step_through_the_frozen_blocks_in_one_pass_is_the_same_step():
    found = []
    for wrap in (lambda model: model, Opaque):
        backbone = Backbone(wrap(dinov2()), prefix_tokens=1, image_size=8)
        keras.utils.set_random_seed(1)
        model = rk.models.RelViT(rk.models.InteractionClassifier(backbone, list("abc")), 3, seed=0)
        model.compile(keras.optimizers.SGD(0.01), rk.losses.InteractionLoss())
        logs = model.train_on_batch(*random_batch())
        found.append([logs, *values(backbone.trainable_weights)])
    assert_all_close(*found, atol=1e-4)


def test_blocks_that_drop_are_not_run_apart():
    assert as_transformer(dinov2()) and not as_transformer(dinov2(dropout_rate=0.5))


@pytest.mark.parametrize("swiglu", [False, True])
def test_the_frozen_blocks_output_stands_in_for_pixels(swiglu):
    model, images = dinov2(use_swiglu_ffn=swiglu), random_batch()[0]["image"]
    backbone = Backbone(model)
    tokens = FrozenBlocks(backbone)(images)
    expected = to_numpy(Backbone(Opaque(model))(images))
    np.testing.assert_allclose(to_numpy(backbone(tokens)), expected, atol=1e-5)


def test_lora_reaches_the_blocks():
    model, images = dinov2(), random_batch()[0]["image"]
    before = to_numpy(Backbone(model)(images))
    query = model.encoder.layers[1].attention.attention.query_dense
    query.enable_lora(2)
    query.lora_kernel_b.assign(np.ones(query.lora_kernel_b.shape))
    actual, expected = (to_numpy(Backbone(one)(images)) for one in (model, Opaque(model)))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.abs(actual - before).max() > 1e-2


def test_a_weight_that_trains_inside_a_frozen_block_is_not_cut_off():
    transformer = as_transformer(model := dinov2())
    assert transformer.frozen_depth() == 1
    model.encoder.layers[0].norm1.trainable = True
    assert transformer.frozen_depth() == 0


@pytest.mark.quick_on("tensorflow")
def test_patches_as_a_product_train_as_the_convolution_does():
    found, (inputs, targets) = [], random_batch()
    for wrap in (lambda model: model, Opaque):
        (extractor := dinov2()).embeddings.trainable = True
        backbone = Backbone(wrap(extractor), [0.5] * 3, prefix_tokens=1, image_size=8)
        keras.utils.set_random_seed(1)
        model = rk.models.InteractionClassifier(backbone, list("abc"))
        model.compile(keras.optimizers.SGD(1.0), rk.losses.InteractionLoss(), run_eagerly=True)
        before = values(extractor.embeddings.patch_embeddings.weights)
        model.train_on_batch(inputs["image"], targets)
        found.append(values(extractor.embeddings.patch_embeddings.weights))
        assert np.abs(found[-1][0] - before[0]).max() > 1e-3
    assert_all_close(*found, atol=1e-5)


@pytest.mark.quick_on("tensorflow")
@pytest.mark.parametrize(("instructions", "count"), [({"avx2"}, 2), ({"avx2", "avx512f"}, 1)])
def test_a_step_in_the_cpus_forms_trains_as_an_eager_one_does(monkeypatch, instructions, count):
    monkeypatch.setattr(cpu_forms, "_WORTH_COMPILING", 1)
    monkeypatch.setattr(cpu_forms, "cpu_has", instructions.__contains__)
    compiled, found, (inputs, targets) = cpu_forms._compiled, [], random_batch()
    compiled.cache_clear()
    for is_eager in (True, False):
        backbone = Backbone(dinov2(), [0.5] * 3, prefix_tokens=1, image_size=8)
        keras.utils.set_random_seed(1)
        model = rk.models.InteractionClassifier(backbone, list("abc"))
        model.compile(keras.optimizers.SGD(1.0), rk.losses.InteractionLoss(), run_eagerly=is_eager)
        model.train_on_batch(inputs["image"], targets)
        found.append(values(backbone.weights))
        is_used = cpu_forms._is_tensorflow_on_a_cpu() and not is_eager
        assert compiled.cache_info().currsize == count * is_used
    assert_all_close(*found, atol=1e-5)


@pytest.mark.quick_on("tensorflow")
@pytest.mark.parametrize("is_large", [False, True])
def test_a_predictor_gives_the_models_own_outputs(monkeypatch, is_large):
    monkeypatch.setattr(cpu_forms, "_is_large", lambda _: is_large)
    monkeypatch.setattr(cpu_forms, "cpu_has", "avx2".__eq__)
    tokens = keras.Input((None, 6))
    x = keras.layers.MultiHeadAttention(2, 4, bias_initializer="normal")(tokens, tokens)
    x = keras.layers.MultiHeadAttention(2, 4, 3)(x, tokens, use_causal_mask=True)
    mask = keras.ops.all(tokens[:, None] > -1, -1)
    x = keras.layers.MultiHeadAttention(2, 4, 3)(x, tokens, attention_mask=mask)
    x = keras.layers.LayerNormalization(beta_initializer="normal", gamma_initializer="normal")(x)
    x = keras.layers.EinsumDense("abc,cde->abde", (None, 2, 3), "softmax", "e")(x)
    x = keras.layers.Dense(5, "gelu", bias_initializer="normal")(x)
    x = keras.layers.Dense(5, lambda x: keras.ops.softmax(x, axis=1))(x)
    x = (adapted := keras.layers.Dense(4, use_bias=False))(x)
    model = keras.Model(tokens, keras.layers.Dense(6, "glu")(x))
    adapted.enable_lora(2, b_initializer="normal")
    predict = backend.devices.local_predictor(model)
    for count in (3, 7, 5):  # Keras traces the last for any length.
        batch = np.random.default_rng(count).normal(size=(2, count, 6)).astype("float32")
        np.testing.assert_allclose(predict(batch), to_numpy(model(batch)), atol=1e-6)
    assert not any("call" in vars(layer) for layer in model.layers)


@pytest.mark.quick_on("tensorflow")
@pytest.mark.parametrize(("before", "own"), [("float16", "float32"), ("float32", "float16")])
def test_a_compiled_norm_gives_its_layers_dtype(monkeypatch, before, own):
    monkeypatch.setattr(cpu_forms, "_WORTH_COMPILING", 1)
    norm = keras.layers.LayerNormalization(dtype=own)
    model = keras.Sequential([keras.Input((3, 4)), keras.layers.Dense(4, dtype=before), norm])
    assert backend.devices.local_predictor(model)(np.ones((2, 3, 4), "float32")).dtype == own


def test_siglips_gelu_is_among_the_activations_that_may_be_fused():
    layer = keras.layers.Dense(2, keras_hub.src.utils.keras_utils.gelu_approximate)
    assert cpu_forms._axes(layer) == 1

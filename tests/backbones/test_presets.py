import keras
import keras_hub
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.backbones import from_preset
from relvit_keras.backbones.families import token_shape
from tests.backbones.checkpoints import random_images, save_checkpoint, transformers_tokens
from tests.helpers import BACKEND, random_batch, small_backbone, to_numpy, values


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("kind", "size", "prefix"),
    [
        ("dinov2", 32, 1),
        ("dinov2", 80, 1),
        ("registers", 32, 3),
        ("vit", 32, 1),
        ("bare_vit", 32, 1),
        pytest.param("swin", 32, 0, marks=pytest.mark.slow_on("tensorflow", "jax")),
        pytest.param("swin", 64, 0, marks=pytest.mark.slow_on("jax")),
    ],
)
def test_gives_the_tokens_of_transformers(kind, size, prefix, tmp_path):
    images = random_images(size)
    expected = transformers_tokens(save_checkpoint(kind, tmp_path), images)
    first, patches = from_preset(tmp_path, size)(images, with_class_token=True)
    np.testing.assert_allclose(to_numpy(patches), expected[:, prefix:], atol=1e-4)
    np.testing.assert_allclose(to_numpy(first), expected[:, 0], atol=1e-4)
    assert token_shape(str(tmp_path), size) == tuple(patches.shape[1:])


def save_resnet_preset(folder):
    resnet = keras_hub.models.ResNetBackbone([64], [3], [64, 8], [1, 2], [1, 2], "basic_block")
    resnet.save_to_preset(str(folder))
    converter = keras_hub.layers.ResNetImageConverter(scale=[0.01, 0.02, 0.03], offset=-1.5)
    converter.save_to_preset(str(folder))
    return resnet


def test_a_keras_hub_preset_brings_its_normalisation(tmp_path):
    images = random_images(16)
    expected = save_resnet_preset(tmp_path)(images * np.float32([0.01, 0.02, 0.03]) - 1.5)
    actual = to_numpy(from_preset(tmp_path, 16)(images))
    np.testing.assert_allclose(actual, to_numpy(expected).reshape(2, 4, 8), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "blocks", "trained"),
    [
        ("pvt", 1, ["stage4/"]),
        ("dinov2", 2, ["layers_1/", "layers_2/", "layernorm/"]),
        ("vit", 1, ["transformer_block_3/", "vit_encoder/ln/"]),
        ("swin", 2, ["stage_1/", "stage_0/downsample/", "^norm/"]),
        ("resnet", 1, ["stack1_block1_"]),
    ],
)
def test_only_the_last_blocks_train_and_saving_keeps_that(kind, blocks, trained, tmp_path):
    save_resnet_preset(tmp_path) if kind == "resnet" else save_checkpoint(kind, tmp_path)
    backbone = from_preset(tmp_path, 32, trainable_blocks=blocks)
    wanted = [any(part in f"^{weight.path}" for part in trained) for weight in backbone.weights]
    before = values(backbone.weights)

    model = rk.models.RelViT(rk.models.InteractionClassifier(backbone, list("abc")), 3)
    # The decay moves even a weight with no gradient, such as the bias of a key.
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=1)
    model.compile(optimizer, rk.losses.InteractionLoss(), run_eagerly=BACKEND == "tensorflow")
    inputs, labels = random_batch(size=32)
    model.train_on_batch(inputs, labels)
    after = values(backbone.weights)
    assert [bool(np.any(new != old)) for new, old in zip(after, before, strict=True)] == wanted

    model.save(tmp_path / "model.keras")
    loaded = rk.load_model(tmp_path / "model.keras")
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in model.weights]
    np.testing.assert_allclose(to_numpy(loaded(inputs)), to_numpy(model(inputs)), atol=1e-5)


@pytest.mark.parametrize("change", [-0.5, 0.5])
def test_dinov2s_trained_positions_survive_saving(change, tmp_path):
    save_checkpoint("dinov2", tmp_path)
    backbone = from_preset(tmp_path, 32)
    positions = backbone.extractor.embeddings.interpolated_position_embeddings
    positions.assign(positions.numpy() + change)
    backbone.save(tmp_path / "model.keras")
    loaded = rk.load_model(tmp_path / "model.keras").extractor.embeddings
    np.testing.assert_array_equal(
        loaded.interpolated_position_embeddings.numpy(), positions.numpy()
    )


@pytest.mark.parametrize("kind", ["pvt", "dinov2", "vit", "swin"])
def test_takes_a_dtype_policy(kind, tmp_path):
    images = random_images(64)
    expected = transformers_tokens(save_checkpoint(kind, tmp_path), images)
    tokens = from_preset(tmp_path, 64, dtype="mixed_bfloat16")(images)
    assert keras.backend.standardize_dtype(tokens.dtype) == "bfloat16"
    error = to_numpy(keras.ops.cast(tokens, "float32")) - expected[:, -tokens.shape[1] :]
    assert np.abs(error).mean() < 0.05


def test_any_saved_extractor_gets_the_pixels_as_they_are(tmp_path):
    layers, images = small_backbone(), random_images(8)
    extractor = keras.Model(layers.inputs[0], layers.outputs[0])
    extractor.save(tmp_path / "own.keras")
    backbone = from_preset(tmp_path / "own.keras", 8)
    expected = to_numpy(extractor(images)).reshape(2, 4, 6)
    np.testing.assert_allclose(to_numpy(backbone(images)), expected, atol=1e-5)
    assert len(backbone.trainable_weights) == 2
    with pytest.raises(rk.InputError, match="not a backbone for 16 px images"):
        from_preset(tmp_path / "own.keras", 16)
    with pytest.raises(rk.InputError, match="keeps the dtype it was saved with, float32"):
        from_preset(tmp_path / "own.keras", 8, dtype="mixed_float16")


@pytest.mark.parametrize("size", [32, 50])
def test_tiny_has_the_shape_that_check_reports(size):
    tokens = from_preset("tiny", size)(random_images(size))
    assert token_shape("tiny", size) == tuple(tokens.shape[1:])


def test_says_what_is_wrong(tmp_path):
    with pytest.raises(rk.InputError, match="dinov2-small: no such backbone"):
        from_preset("dinov2-small")
    with pytest.raises(rk.InputError, match=r"config\.json: No such file"):
        from_preset(tmp_path)
    with pytest.raises(rk.InputError, match="at least 32; got 16"):
        from_preset("tiny", 16)
    save_checkpoint("swin", tmp_path)
    with pytest.raises(rk.InputError, match="an image size that is a multiple of 32; got 48"):
        from_preset(tmp_path, 48)


def test_dinov2_trains_on_after_it_was_saved(tmp_path):
    save_checkpoint("dinov2", tmp_path)
    model = rk.models.InteractionClassifier(from_preset(tmp_path, 32, 0), ["a", "b"])
    model.compile("sgd", rk.losses.InteractionLoss())
    batch = np.ones((2, 32, 32, 3), "float32"), np.eye(2, dtype="float32")
    before = model.train_on_batch(*batch)
    model.save(tmp_path / "model.keras")
    assert model.train_on_batch(*batch) != before


@pytest.mark.parametrize("input_first", [True, False], ids=["from torch", "from the others"])
def test_the_same_blocks_train_whichever_backend_saved_them(input_first, tmp_path):
    save_checkpoint("dinov2", tmp_path)
    backbone = rk.backbones.from_preset(tmp_path, 32, 1)
    layers = backbone.extractor._flatten_layers()
    root, *inner = (layer.trainable for layer in layers if layer.name != "images")
    flags = [root, True, *inner] if input_first else [root, *inner, True]
    opened = type(backbone).from_config(backbone.get_config() | {"trainable_layers": flags})
    assert [w.trainable for w in opened.weights] == [w.trainable for w in backbone.weights]

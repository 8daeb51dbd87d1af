import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.numpy import load_file, save_file

import relvit_keras as rk
from relvit_keras.backbones import from_preset, sources
from relvit_keras.models.pvt import PVTv2
from tests.backbones.checkpoints import random_images, save_checkpoint, transformers_tokens
from tests.helpers import BACKEND, compiled, to_numpy


@pytest.mark.quick_on("tensorflow", "torch")
@pytest.mark.parametrize(
    "size", [pytest.param((64, 64), marks=pytest.mark.slow_on("tensorflow")), (45, 83)]
)
def test_gives_the_tokens_of_transformers(size, tmp_path):
    images = random_images(*size)
    expected = transformers_tokens(save_checkpoint("pvt", tmp_path), images)
    backbone = from_preset(tmp_path, image_size=64)
    np.testing.assert_allclose(to_numpy(backbone(images)), expected, atol=1e-4)
    if BACKEND == "tensorflow":  # Under XLA it takes the other form of the depthwise convolution.
        np.testing.assert_allclose(compiled(backbone)(images), expected, atol=1e-4)


def authors_names(model):
    """`model`'s weights as the PVTv2 authors name them."""
    layers, state = {"head": torch.nn.Linear(2, 2)}, {}
    for number, stage in enumerate(model.encoder.layers, start=1):
        layers[f"patch_embed{number}.proj"] = stage.patch_embedding.proj
        layers[f"patch_embed{number}.norm"] = stage.patch_embedding.layer_norm
        layers[f"norm{number}"] = stage.layer_norm
        for index, block in enumerate(stage.blocks):
            prefix, attention = f"block{number}.{index}", block.attention
            parts = {
                "norm1": block.layer_norm_1,
                "norm2": block.layer_norm_2,
                "attn.q": attention.query,
                "attn.proj": attention.proj,
                "mlp.fc1": block.mlp.dense1,
                "mlp.dwconv.dwconv": block.mlp.dwconv.dwconv,
                "mlp.fc2": block.mlp.dense2,
            }
            if number < 4:
                parts |= {"attn.sr": attention.spatial_reduction, "attn.norm": attention.layer_norm}
            layers |= {f"{prefix}.{name}": part for name, part in parts.items()}
            for kind in ("weight", "bias"):
                halves = getattr(attention.key, kind), getattr(attention.value, kind)
                state[f"{prefix}.attn.kv.{kind}"] = torch.cat(halves).detach()
    for name, layer in layers.items():
        state |= {f"{name}.{kind}": tensor for kind, tensor in layer.state_dict().items()}
    return state


def test_reads_the_authors_files(tmp_path):
    model, images = save_checkpoint("pvt", tmp_path), random_images(64)
    torch.save(authors_names(model), tmp_path / "pvt_v2.pth")
    tokens = to_numpy(from_preset(tmp_path / "pvt_v2.pth", image_size=64)(images))
    expected = transformers_tokens(model, images, *sources.IMAGENET)
    np.testing.assert_allclose(tokens, expected, atol=1e-3)


def test_refuses_a_name_unmatched_in_either_direction(tmp_path):
    save_checkpoint("pvt", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["extra"] = weights.pop("pvt_v2.encoder.layers.1.blocks.1.mlp.dense1.bias")
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(rk.InputError, match=r"lacks block2.1.mlp.fc1.bias\n.*PVTv2 has no extra"):
        from_preset(tmp_path)


# The paper's Table 2, whose counts include a 1,000-class head.
@pytest.mark.skipif(BACKEND != "torch", reason="counts are the same everywhere, and quickest here")
@pytest.mark.parametrize(
    ("size", "millions"),
    [
        (0, 3.7),
        (1, 14.0),
        (2, 25.4),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(3, 45.2), (4, 62.6), (5, 82.0)]
        ),
    ],
)
def test_has_the_published_sizes(size, millions):
    sizes = sources.PVT_SIZES[f"pvt_v2_b{size}"]
    count = PVTv2(**sizes).count_params()
    assert round((count + 1000 * (sizes["widths"][-1] + 1)) / 1e6, 1) == millions
    if size == 0:  # The default configuration there is b0.
        assert count == hf.PvtV2Model(hf.PvtV2Config()).num_parameters()


def test_drops_whole_branches_in_training_only():
    model = PVTv2([8], [2], [1], [1], [1], drop_path=0.5)
    images = np.repeat(random_images(8)[:1] / 255, 100, axis=0)

    def distinct(training):
        return len(np.unique(to_numpy(model(images, training=training)).round(3), axis=0))

    assert (distinct(False), distinct(True)) == (1, 4)  # The last block's two branches, on or off.

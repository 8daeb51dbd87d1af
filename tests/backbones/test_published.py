"""Real checkpoints, against PyTorch."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.nn import functional

from relvit_keras.backbones import from_preset, sources
from relvit_keras.backbones.families import token_shape
from tests.backbones.checkpoints import random_images, transformers_tokens
from tests.helpers import BACKEND, to_numpy

pytestmark = pytest.mark.skipif(
    not os.environ.get("RELVIT_TEST_DOWNLOADS"), reason="RELVIT_TEST_DOWNLOADS is unset"
)
once = pytest.mark.skipif(
    BACKEND != "torch", reason="large, and no code of ours differs by backend"
)


def download(name):
    try:
        files = ["config.json", "model.safetensors"]
        return Path(snapshot_download(name.removeprefix("hf://"), allow_patterns=files))
    except OSError as error:
        pytest.skip(f"the hub did not serve {name}: {error}")


@pytest.mark.parametrize(
    ("name", "size", "normalization"),
    [
        ("hf://facebook/dinov2-small", 112, sources.IMAGENET),
        ("hf://microsoft/swin-tiny-patch4-window7-224", 224, sources.IMAGENET),
        pytest.param(
            "hf://google/vit-base-patch16-224", 160, (0.5, 0.5), marks=[once, pytest.mark.slow]
        ),
    ],
)
def test_gives_the_tokens_of_transformers(name, size, normalization):
    images = random_images(size)
    model = hf.AutoModel.from_pretrained(download(name)).eval()
    expected = transformers_tokens(model, images, *normalization)
    tokens = from_preset(name, size).predict_on_batch(images)
    gap = np.abs(tokens - expected[:, -tokens.shape[1] :]).max()
    print(f"{name} on {BACKEND}: largest gap {gap:.1e}")
    assert gap < 1e-3
    assert token_shape(name, size) == tokens.shape[1:]


@once
def test_resnet18_equals_plain_pytorch():
    name, images = "hf://timm/resnet18.a1_in1k", random_images(80)
    weights = load_file(download(name) / "model.safetensors")

    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    mean, std = np.float32(sources.IMAGENET)
    x = torch.tensor((images / 255 - mean) / std).permute(0, 3, 1, 2)
    x = functional.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in [f"layer{stage}.{index}." for stage in (1, 2, 3, 4) for index in (0, 1)]:
        stride = 2 if f"{block}downsample.0.weight" in weights else 1
        inner = conv_norm(x, f"{block}conv1", f"{block}bn1", stride).relu()
        if stride == 2:
            x = conv_norm(x, f"{block}downsample.0", f"{block}downsample.1", stride)
        x = (x + conv_norm(inner, f"{block}conv2", f"{block}bn2")).relu()

    tokens = to_numpy(from_preset(name, 80)(images))
    np.testing.assert_allclose(tokens, x.flatten(2).transpose(1, 2), atol=1e-3)
    assert token_shape(name, 80) == tokens.shape[1:]

"""Small `transformers` models with random weights, saved as the published ones are."""

import json

import numpy as np
import torch
import transformers as hf

MEAN, STD = [0.3, 0.5, 0.6], [0.2, 0.3, 0.4]
_VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
_MAKERS = {
    "pvt": lambda: hf.PvtV2ForImageClassification(
        hf.PvtV2Config(hidden_sizes=[8, 16, 20, 32], depths=[1, 2, 1, 1], mlp_ratios=[4, 2, 2, 1])
    ),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(image_size=56, **_VIT)),
    "registers": lambda: hf.Dinov2WithRegistersModel(
        hf.Dinov2WithRegistersConfig(image_size=56, num_register_tokens=2, **_VIT)
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(image_size=48, intermediate_size=32, layer_norm_eps=0.01, **_VIT)
    ),
    "bare_vit": lambda: hf.ViTModel(hf.ViTConfig(image_size=32, intermediate_size=32, **_VIT)),
    "swin": lambda: hf.SwinForImageClassification(
        hf.SwinConfig(image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4)
    ),
}


def save_checkpoint(kind, folder):
    """Save one, and return its `transformers` model."""
    torch.manual_seed(0)
    model = _MAKERS[kind]().eval()
    with torch.no_grad():  # No bias stays 0 and no scale 1, so that each has to be converted.
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor = {"image_mean": MEAN, "image_std": STD, "size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model.base_model


def transformers_tokens(model, images, mean=MEAN, std=STD):
    """Its last hidden state as (B, tokens, C), class and register tokens included."""
    pixels = torch.tensor((images / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)
    options = {"interpolate_pos_encoding": True} if isinstance(model, hf.ViTModel) else {}
    with torch.no_grad():
        hidden = model(pixels, **options).last_hidden_state
    return (hidden.flatten(2).transpose(1, 2) if hidden.ndim == 4 else hidden).numpy()


def random_images(height, width=None):
    return np.random.default_rng(0).uniform(0, 255, (2, height, width or height, 3)).astype("f")

"""From pixels and word ids to scores and embeddings, on any backend."""

from collections.abc import Mapping

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.backend import Steps
from relvit_keras.errors import InputError
from relvit_keras.layers.tokens import as_tokens
from relvit_keras.models import wrapping
from relvit_keras.serving.exporting.plan import Plan


def outputs(model: keras.Model, plan: Plan, batch: Mapping[str, Tensor]) -> Tensor:
    """What the model returns, (B, labels)."""
    shapes = {name: (None, *tensor.shape[1:]) for name, tensor in batch.items()}
    result = model(wrapping.pick(batch, wrapping.input_keys(model, shapes)), training=False)
    if tuple(getattr(result, "shape", ()))[1:] != (len(plan.labels),):
        found = keras.tree.map_structure(lambda tensor: (None, *tensor.shape[1:]), result)
        raise InputError(f"there are {len(plan.labels)} labels, but {model.name} returns {found}")
    result = ops.cast(result, "float32")
    return result + ops.array(plan.offsets, "float32") if plan.offsets else result


def as_scores(result: Tensor, plan: Plan) -> Tensor:
    return result if plan.activation == "none" else getattr(ops, plan.activation)(result)


def embedded_input(plan: Plan) -> str | None:
    """The tensor of a request that `embed` takes; None if there is nothing to embed."""
    if not plan.image_size:
        return "features"
    return None if plan.backbone_path is None else "image_bytes"


def embedding(model: keras.Model, plan: Plan, batch: Mapping[str, Tensor]) -> Tensor:
    """The pooled image features, (B, C)."""
    if not plan.image_size:
        features = batch["features"]
        regions = ops.reshape(features, (ops.shape(features)[0], -1, features.shape[-1]))
        count = ops.sum(ops.cast(ops.any(regions != 0, axis=-1), "float32"), axis=1, keepdims=True)
        return ops.sum(regions, axis=1) / ops.maximum(count, 1)  # A region of zeros is padding.
    if isinstance(model, Steps) and hasattr(model, "embed"):  # It pools in its own way.
        return ops.cast(model.embed(batch["image"], training=False), "float32")
    backbone = wrapping.layer_at(model, plan.backbone_path or [])
    features = ops.cast(backbone(batch["image"], training=False), "float32")
    return features if len(features.shape) == 2 else ops.mean(as_tokens(features), axis=1)

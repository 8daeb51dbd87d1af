"""From pixels and word ids to scores and embeddings, on any backend."""

from collections.abc import Mapping

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.errors import InputError
from relvit_keras.models import wrapping
from relvit_keras.models.embedding import embed_images, embed_regions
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
        return embed_regions(batch["features"])
    return embed_images(model, plan.backbone_path or [], batch["image"])

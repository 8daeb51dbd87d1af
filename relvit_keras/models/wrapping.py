"""How `RelViT` finds its way around a model that it did not write."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from relvit_keras._typing import Shape, Tensor
from relvit_keras.errors import InputError


def unwrapped(model: keras.Model) -> keras.Model:
    """The task model inside any `RelViT` and `RUBi`."""
    return unwrapped(model.task_model) if hasattr(model, "task_model") else model


def backbone_path(model: keras.Model, backbone: keras.Layer | str | None) -> list[int]:
    """Indices into `.layers` that lead from `model` to its backbone.

    A path survives saving, where the generated name of a layer does not.
    """
    if backbone is None or isinstance(backbone, str):
        name = backbone or "backbone"
        by_name = {layer.name: layer for layer in model.layers}
        backbone = getattr(model, name, by_name.get(name))
        if not isinstance(backbone, keras.Layer):
            raise InputError(
                f"{model.name} has no attribute or layer {name!r}. Pass backbone=, the sub-model "
                f"that maps pixels to tokens. Its layers are {', '.join(by_name)}"
            )
    path = _search(model, backbone)
    if path is None:
        raise InputError(
            f"{backbone.name} is not a layer of {model.name}. Call it as one, `backbone(images)`, "
            "rather than building on `backbone.output`"
        )
    return path


def _search(parent: keras.Layer, wanted: keras.Layer) -> list[int] | None:
    if parent is wanted:
        return []
    for index, child in enumerate(parent.layers if isinstance(parent, keras.Model) else ()):
        if (path := _search(child, wanted)) is not None:
            return [index, *path]
    return None


def layer_at(model: keras.Model, path: Sequence[int]) -> keras.Layer:
    for index in path:
        model = model.layers[index]
    return model


def input_keys(model: keras.Model, shapes: Mapping[str, Shape]) -> Any:
    """The batch's keys, in the structure that `model` takes: one key, a list or a dict.

    None stands for a dict of whatever each batch holds.
    """
    declared = getattr(model, "input", None) if isinstance(model, keras.Function) else None
    if declared is None:  # Subclassed or Sequential: it declares nothing.
        bare = list(shapes) == ["image"] and _takes_a_tensor(model, shapes["image"])
        return "image" if bare else None
    if not isinstance(declared, Mapping) and len(model.inputs) == 1:
        return keras.tree.map_structure(lambda _: "image", declared)

    keys = (
        {key: key for key in declared}
        if isinstance(declared, Mapping)
        else [tensor.name for tensor in model.inputs]
    )
    if missing := [key for key in keys if key not in shapes]:
        raise InputError(f"{model.name} takes {missing}, but the batch has only {list(shapes)}")
    return keys


def _takes_a_tensor(model: keras.Model, image_shape: Shape) -> bool:
    """Try it on shapes alone. A model that expects a dict fails as soon as it looks up a key."""
    try:
        if not model.built and type(model).build is not keras.Model.build:
            model.build(image_shape)
        model.compute_output_spec(keras.KerasTensor(image_shape))
    except Exception:  # How it fails is up to its code and the backend.
        return False
    return True


def pick(batch: Mapping[str, Tensor], keys: Any) -> Any:
    """The batch's values, arranged as `input_keys` said."""
    if keys is None:
        return batch
    if isinstance(keys, str):
        return batch[keys]
    return (
        {key: batch[key] for key in keys} if isinstance(keys, Mapping) else [batch[k] for k in keys]
    )

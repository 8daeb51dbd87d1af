"""How the package finds its way around a model that it did not write."""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import keras

import relvit_keras.losses  # Importing a class registers it with Keras.
import relvit_keras.metrics.streaming  # noqa: F401
from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor
from relvit_keras.backend.cpu_forms import in_cpu_forms
from relvit_keras.backend.internals import all_layers
from relvit_keras.choices import DTYPES
from relvit_keras.errors import InputError
from relvit_keras.models.backbone import Backbone


def wrappers_and_task(model: keras.Model) -> list[keras.Model]:
    """Any `RelViT` and `RUBi` from the outside in, and last the task model."""
    is_wrapper = isinstance(model, backend.BaseModel) and hasattr(model, "task_model")
    return [model, *(wrappers_and_task(model.task_model) if is_wrapper else ())]


def unwrapped(model: keras.Model) -> keras.Model:
    """The task model inside any `RelViT` and `RUBi`."""
    return wrappers_and_task(model)[-1]


def text_encoder_of(task_model: keras.Model) -> Any:
    """That of one of this package's models, which takes its stored output as `"word_vectors"`."""
    is_ours = isinstance(task_model, backend.BaseModel)
    return getattr(task_model, "text_encoder", None) if is_ours else None


def stored_input_makers(task_model: keras.Model) -> dict[str, Any]:
    """By its key in a batch, each frozen part whose stored output the model takes in its place."""
    backbone = task_model.backbone if isinstance(task_model, backend.BaseModel) else None
    parts = {"features": backbone, "word_vectors": text_encoder_of(task_model)}
    return {key: part for key, part in parts.items() if part and not part.trainable_weights}


def backbone_that_takes_tokens(model: keras.Model) -> Any:
    """The backbone, if its frozen blocks' output can stand in for the pixels in a batch."""
    backbone = _direct_backbone(model)
    return backbone if backbone and backbone._frozen_depth() > 0 else None


def embeds_alike(model: keras.Model) -> bool:
    """Whether its backbone makes the same of an image in every step of training, and after it."""
    if not (backbone := _direct_backbone(model)) or not backbone.built:
        return False
    draws_at_random = len(backbone.variables) > len(backbone.weights)  # Seeds are no weights.
    return not (backbone.trainable_weights or draws_at_random)


def _direct_backbone(model: keras.Model) -> Any:
    """The backbone, if the pixels go straight to it, as no code of a user's promises."""
    *wrappers, task_model = wrappers_and_task(model)
    backbone = task_model.backbone if isinstance(task_model, backend.BaseModel) else None
    if not isinstance(backbone, Backbone):
        return None
    given_the_batch = [
        getattr(type(wrapper), name)
        for wrapper in wrappers
        for name in ("call", "train_step", "test_step", "compute_loss", "compute_metrics")
    ]
    return None if own_classes(task_model) or any(map(is_own, given_the_batch)) else backbone


def backbone_path(
    model: keras.Model, backbone: keras.Layer | str | None, required: bool = True
) -> list[int] | None:
    """Indices into `.layers` that lead from `model` to its backbone.

    A path survives saving, where the generated name of a layer does not. It is None only if the
    backbone is not `required`, and is not found.
    """
    if backbone is None or isinstance(backbone, str):
        name = backbone or "backbone"
        by_name = {layer.name: layer for layer in model.layers}
        backbone = getattr(model, name, by_name.get(name))
        if not isinstance(backbone, keras.Layer) and required:
            raise InputError(
                f"{model.name} has no attribute or layer {name!r}. Pass backbone=, the sub-model "
                f"that maps pixels to tokens. Its layers are {', '.join(by_name)}"
            )
    path = _search(model, backbone)
    if path is None and required:
        assert isinstance(backbone, keras.Layer)
        raise InputError(
            f"{backbone.name} is not a layer of {model.name}. Call it as one, `backbone(images)`, "
            "rather than building on `backbone.output`"
        )
    return path


def find_backbone(model: keras.Model, named: keras.Layer | str | None = None) -> list[int] | None:
    """The path from the task model to the backbone that is `named`, or else to a known one."""
    task = unwrapped(model)
    if named is not None:
        return backbone_path(task, named)
    known = [model._backbone()] if isinstance(model, backend.BaseModel) else []
    presets = [layer for layer in task.layers if isinstance(layer, Backbone)]
    candidates = [*known, None, *presets * (len(presets) == 1)]  # None stands for `.backbone`.
    paths = (backbone_path(task, candidate, required=False) for candidate in candidates)
    return next((path for path in paths if path is not None), None)


def declared_inputs(model: keras.Model) -> dict[str, Shape]:
    """The shapes that a Functional or Sequential model fixes, by their keys in a batch."""
    inputs = getattr(model, "inputs", None) or []
    if isinstance(model, keras.Function) and isinstance(model.input, Mapping):
        return {key: tuple(tensor.shape) for key, tensor in model.input.items()}
    if len(inputs) == 1:
        return {"image": tuple(inputs[0].shape)}
    return {tensor.name: tuple(tensor.shape) for tensor in inputs}


def built_inputs(model: keras.Model) -> dict[str, Shape]:
    """Those, or else the shapes that it was first called on."""
    shapes = declared_inputs(model) or (model.get_build_config() or {}).get("input_shape") or {}
    return dict(shapes) if isinstance(shapes, Mapping) else {"image": shapes}


def square_side(shape: Shape | None) -> int | None:
    """Of a batch of images, if it is fixed."""
    return (
        int(shape[1]) if shape and len(shape) == 4 and shape[1] == shape[2] and shape[1] else None
    )


def declared_image_size(model: keras.Model, path: Sequence[int] | None) -> int | None:
    """The side of the images that the model, or the backbone at `path`, says it takes."""
    backbone = layer_at(model, path or [])
    sides = (
        square_side(declared_inputs(model).get("image")),
        getattr(backbone, "image_size", None),
        square_side(declared_inputs(backbone).get("image")),
    )
    return next((int(side) for side in sides if side), None)


def _search(parent: keras.Layer, wanted: object) -> list[int] | None:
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


def build_on(model: keras.Model, shapes: Mapping[str, Shape], keys: Any) -> None:
    """Give a subclass its weights, so that `load_weights` has somewhere to put a file's."""
    if not model.built:
        with suppress(Exception):  # It may need other keys or dtypes. Its first batch has those.
            model(pick({key: keras.KerasTensor(shape) for key, shape in shapes.items()}, keys))


def keys_for(model: keras.Model, batch: Mapping[str, Tensor]) -> Any:
    """`input_keys`, for a built model and a batch of tensors. This package's take any dict."""
    if isinstance(model, backend.BaseModel):
        return None
    return input_keys(model, {name: (None, *tensor.shape[1:]) for name, tensor in batch.items()})


def pick(batch: Mapping[str, Tensor], keys: Any) -> Any:
    """The batch's values, arranged as `input_keys` said."""
    if keys is None:
        return batch
    if isinstance(keys, str):
        return batch[keys]
    return (
        {key: batch[key] for key in keys} if isinstance(keys, Mapping) else [batch[k] for k in keys]
    )


@contextmanager
def outputs_of(layer: keras.Layer) -> Iterator[list[Any]]:
    """A list that gets what `layer` returns, each time that a model calls it in the block."""
    outputs: list[Any] = []
    call = layer.call
    own = {"call": call} if "call" in vars(layer) else {}

    @wraps(call)
    def watched(*inputs: Any, **options: Any) -> Any:
        outputs.append(call(*inputs, **options))
        return outputs[-1]

    vars(layer)["call"] = watched
    try:
        yield outputs
    finally:
        del vars(layer)["call"]
        vars(layer).update(own)


def export_task_model(
    self: keras.Model,
    filepath: str | os.PathLike[str],
    format: str = "tf_saved_model",
    verbose: bool | None = None,
    input_signature: Any = None,
    **kwargs: Any,
) -> None:
    """Export the task model alone, which takes no views or concepts. See `keras.Model.export`."""
    signature = input_signature or _task_signature(self)
    unwrapped(self).export(filepath, format, verbose, signature, **kwargs)


def _task_signature(wrapper: keras.Model) -> list[Any] | None:
    """None where Keras can tell it, or where nothing can."""
    model = unwrapped(wrapper)
    if declared_inputs(model) or not model.built:
        return None
    shapes = built_inputs(wrapper) or built_inputs(model)
    questions = {}
    if isinstance(model, backend.BaseModel):  # Its batches may have held a frozen part's output.
        side = model.backbone and declared_image_size(model.backbone, [])
        if side and len(shapes.get("image", ())) != 4:
            shapes["image"] = (None, side, side, 3)
        key = "image" if "image" in shapes else "features"
        shapes = {key: shapes[key]}
        if encoder := getattr(model, "encoder", None):
            questions = encoder.encode([])
    specs = {
        key: keras.InputSpec("float32", (None, *shape[1:]), name=key)
        for key, shape in shapes.items()
        if key not in ("views", "concepts")
    }
    if not questions:
        return [pick(specs, input_keys(model, {key: spec.shape for key, spec in specs.items()}))]
    for key, ids in questions.items():
        specs[key] = keras.InputSpec("int32", (None, *ids.shape[1:]), name=key)
    return [specs]


def predict_rows(model: keras.Model, inputs: Any) -> Any:
    """`predict_on_batch`, for arrays. On TensorFlow a lone image goes in twice.

    With oneDNN, TensorFlow 2.22 can take a hundred times as long to convolve one image as two.
    """
    arrays, predict = keras.tree.flatten(inputs), in_cpu_forms(model)(model.predict_on_batch)
    is_lone_image = len(arrays[0]) == 1 and any(array.ndim == 4 for array in arrays)
    if not (is_lone_image and keras.backend.backend() == "tensorflow"):
        return predict(inputs)
    twice = predict(keras.tree.map_structure(lambda x: x.repeat(2, 0), inputs))
    return keras.tree.map_structure(lambda x: x[:1], twice)


def use_policy(model: keras.Layer, policy: str) -> list[tuple[keras.Layer, Any]]:
    """For the layers with float32 weights. Returns each changed one, with the policy it had."""
    others = set(DTYPES) - {policy}
    changed = [(x, x.dtype_policy) for x in all_layers(model) if x.dtype_policy.name in others]
    for layer, _ in changed:
        layer.dtype_policy = policy
    return changed


@contextmanager
def in_policy(model: keras.Layer, policy: str | None) -> Iterator[None]:
    changed = use_policy(model, policy) if policy else []
    try:
        yield
    finally:
        for layer, own in changed:
            layer.dtype_policy = own


def open_model(
    path: str | os.PathLike[str], custom_objects: Mapping[str, Any] | None, compile: bool
) -> keras.Model:
    if not zipfile.is_zipfile(path):
        cause = "not a whole .keras file" if os.path.exists(path) else "no such file"
        raise InputError(f"{path}: {cause}")
    try:
        return keras.saving.load_model(path, custom_objects, compile=compile, safe_mode=True)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        # Keras nests the cause in copies of the whole configuration, and advises unsafe loading.
        cause = str(error).rpartition("Exception encountered: ")[2].partition(". ")[0][:300]
        raise InputError(f"{path}: can't be opened in Keras's safe mode: {cause}") from error


def is_own(value: Any) -> bool:
    """Whether a class or function is the user's, and so unknown to a fresh process."""
    return value.__module__.split(".")[0] not in ("keras", "keras_hub", "relvit_keras")


def takes_bytes(model: keras.Model) -> bool:
    """Whether nothing but a `Backbone`, which casts them, sees the pixels."""
    task_model = unwrapped(model)
    is_ours = isinstance(task_model, backend.BaseModel) and not own_classes(model)
    return is_ours and isinstance(task_model.backbone, Backbone)


def own_classes(model: keras.Model) -> dict[str, type]:
    """The user's classes among the model's layers, by the names that a file has for them."""
    classes = filter(is_own, map(type, all_layers(model)))
    return {keras.saving.get_registered_name(kind): kind for kind in classes}

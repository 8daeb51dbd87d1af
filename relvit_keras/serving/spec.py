"""All that an export needs to know besides the model, and the forward pass that follows from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from relvit_keras._typing import Tensor
from relvit_keras._version import __version__
from relvit_keras.choices import (
    ACTIVATIONS,
    DEFAULT_THRESHOLD,
    FRAMING,
    FRAMINGS,
    POS_WEIGHT,
    reads_text,
)
from relvit_keras.errors import InputError, require_choice, require_positive, some_of
from relvit_keras.files import without_folders
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.losses import InteractionLoss
from relvit_keras.metrics.thresholds import Thresholds, even_odds
from relvit_keras.models import wrapping
from relvit_keras.models.familiarity import Familiarity, WithFeatures
from relvit_keras.models.pooling import Embedder, embed_images, embed_regions
from relvit_keras.serving.parser import FittedParser
from relvit_keras.serving.protocol import FORMAT_VERSION, MAX_PIXELS, SAVEDMODEL, Tensors
from relvit_keras.tasks.models import kind_of
from relvit_keras.tasks.tables import task_of_model

_MADE_IN_THE_GRAPH = {"image", "image_bytes", "question", "words", "layout", "views", "concepts"}


@dataclass(frozen=True)
class ExportSpec:
    """`export` explains the fields. `image_size` is None for a model that takes features.

    `calibrated` says that the thresholds were chosen, and are not just the default. `offsets` are
    added to the model's outputs, of which the last `rivals` only take part in a softmax. `parser`
    lays out the questions of `ask` for a routed model, and `agreement` says how well.
    """

    labels: list[str]
    activation: str
    top: int
    thresholds: Thresholds | None
    calibrated: bool
    image_size: int | None
    framing: str
    encoder: QuestionEncoder | None
    example: Tensors
    backbone_path: list[int] | None
    offsets: list[float] | None = None
    rivals: int = 0
    scores: Mapping[str, Any] | None = None
    source: Mapping[str, Any] = field(default_factory=dict)
    parser: FittedParser | None = None
    agreement: Mapping[str, Any] | None = None
    format: str = SAVEDMODEL
    familiarity: Familiarity | None = None

    @property
    def inputs(self) -> dict[str, tuple[str, tuple[int | None, ...]]]:
        """The dtype and shape of each tensor of a request."""
        rows = {name: (array.dtype.name, array.shape[1:]) for name, array in self.example.items()}
        if self.image_size:
            rows["image_bytes"] = "string", ()
        if self.encoder and self.encoder.num_layers:
            rows["words"] = "string", (self.encoder.max_words,)
            rows["layout"] = "int32", (self.encoder.num_layers, self.encoder.max_words)
        elif self.encoder:
            rows["question"] = "string", ()
        return {name: (dtype, (None, *shape)) for name, (dtype, shape) in sorted(rows.items())}

    @property
    def ask_inputs(self) -> list[str] | None:
        """The tensors of a request to `ask`; None if the export has no such signature."""
        if not self.encoder or (self.encoder.num_layers and not self.parser):
            return None
        return sorted(self.inputs.keys() - {"words", "layout"} | {"question"})

    @property
    def embedded_input(self) -> str | None:
        """The tensor of a request that `embed` takes; None if there is nothing to embed."""
        if not self.image_size:
            return "features"
        return None if self.backbone_path is None else "image_bytes"

    @property
    def card(self) -> dict[str, Any]:
        image = {"size": self.image_size, "framing": self.framing, "max_pixels": MAX_PIXELS}
        image |= {"reads_exif": True}  # An export that lacks this key ignores the orientation.
        question = self.encoder and {
            **{name: getattr(self.encoder, name) for name in ("max_words", "num_layers", "prune")},
            "parser": without_folders(self.encoder.parser),
        }
        return {
            "format": self.format,
            "format_version": FORMAT_VERSION,
            "relvit_keras": __version__,
            "source": self.source,
            "scores": self.scores,
            "inputs": {
                name: {"dtype": dtype, "shape": shape}
                for name, (dtype, shape) in self.inputs.items()
            },
            "image": image if self.image_size else None,
            "question": question,
            "ask": self.ask_inputs and {"inputs": self.ask_inputs, "agreement": self.agreement},
            "activation": self.activation,
            "top": self.top,
            "classes": self.labels,
            "thresholds": self.thresholds and self.thresholds.values,
            "top_is_present": bool(self.thresholds and self.thresholds.top_is_present),
            "calibrated": self.calibrated,
            "tells_unfamiliar": self.familiarity is not None,
        } | ({"offsets": self.offsets[: len(self.labels)]} if self.offsets else {})

    def outputs(self, model: keras.Model, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's `"logits"`, (B, labels), and for a classifier `"unfamiliar"`, (B,)."""
        shapes = {name: (None, *tensor.shape[1:]) for name, tensor in batch.items()}
        inputs, more = wrapping.pick(batch, wrapping.input_keys(model, shapes)), {}
        if self.familiarity:
            embedder = Embedder(model, self.backbone_path or [])
            result, features = WithFeatures(model, embedder).call(inputs)
            more["unfamiliar"] = self.familiarity.is_unfamiliar(features)
        else:
            result = model(inputs, training=False)
        if tuple(getattr(result, "shape", ()))[1:] != (len(self.labels) + self.rivals,):
            found = keras.tree.map_structure(lambda tensor: (None, *tensor.shape[1:]), result)
            raise InputError(
                f"there are {len(self.labels)} labels, but {model.name} returns {found}"
            )
        result = ops.cast(result, "float32")
        result = result + ops.array(self.offsets, "float32") if self.offsets else result
        logits = ops.log_softmax(result)[:, : len(self.labels)] if self.rivals else result
        if self.thresholds and not more:  # Every classifier's reply has the same keys.
            more["unfamiliar"] = logits[:, 0] > math.inf
        return {"logits": logits, **more}

    def as_scores(self, result: Tensor) -> Tensor:
        return result if self.activation == "none" else getattr(ops, self.activation)(result)

    def embedding(self, model: keras.Model, batch: Mapping[str, Tensor]) -> Tensor:
        """The pooled image features, (B, C)."""
        if not self.image_size:
            return embed_regions(batch["features"])
        return embed_images(model, self.backbone_path or [], batch["image"])


def make_spec(
    wrapped: keras.Model,
    *,
    labels: Sequence[str] | None = None,
    activation: str | None = None,
    top: int = 5,
    thresholds: Mapping[str, float] | None = None,
    image_size: int | None = None,
    framing: str | None = None,
    encoder: QuestionEncoder | None = None,
    example: Mapping[str, ArrayLike] | None = None,
    backbone: keras.Layer | str | None = None,
    format: str = SAVEDMODEL,
) -> ExportSpec:
    model = wrapping.unwrapped(wrapped)
    if not model.built:
        raise InputError(f"{model.name} has no weights yet: train or call it first")
    task = task_of_model(model, encoder)
    is_ours = bool(kind_of(model, task.name).class_name)
    if is_ours:
        encoder = encoder or task.encoder_of(model, None)
        is_exclusive = task.has_thresholds and (model.exclusive or reads_text(model.head))
        activation = activation or ("softmax" if is_exclusive else task.activation)
    # No default for another's model: a softmax applied twice would still look like scores.
    require_choice("activation", activation, ACTIVATIONS)
    require_positive(top=top, image_size=image_size)

    names = getattr(model, "labels", None) if labels is None else labels
    if names is None or isinstance(names, str) or not 0 < len(set(map(str, names))) == len(names):
        raise InputError("labels must be a list of distinct names, one for each output")
    names = list(map(str, names))
    served_thresholds = None
    if task.has_thresholds:
        default = _default_threshold(wrapped, is_ours) if activation == "sigmoid" else None
        served_thresholds = _in_order(thresholds or {}, names, default or DEFAULT_THRESHOLD)
    elif thresholds is not None:
        raise InputError("thresholds are for recognition; a question has one best answer")
    framing = framing or FRAMING
    require_choice("framing", framing, FRAMINGS)

    arrays = _servable(example or {})
    path = wrapping.find_backbone(wrapped, backbone)
    if "features" not in arrays or (image_size and not is_ours):
        image_size = image_size or _image_size(model, path)
    else:
        image_size = None
    return ExportSpec(
        labels=names,
        activation=str(activation),
        top=min(top, len(names)),
        thresholds=served_thresholds,
        calibrated=bool(thresholds),
        image_size=image_size,
        framing=framing,
        encoder=encoder,
        example=arrays,
        backbone_path=path,
        format=format,
    )


def _default_threshold(model: keras.Model, is_ours: bool) -> float:
    """Even odds under its loss. This package's classifier is saved without the usual one."""
    if not model.compiled:
        return even_odds(POS_WEIGHT if is_ours else 1)
    return even_odds(model.loss.pos_weight if isinstance(model.loss, InteractionLoss) else 1)


def _in_order(given: Mapping[str, float], labels: Sequence[str], default: float) -> Thresholds:
    if unknown := sorted(set(given) - set(labels)):
        raise InputError(f"thresholds names {some_of(unknown)}, which the labels don't hold")
    return Thresholds([float(given.get(label, default)) for label in labels])


def _servable(example: Mapping[str, ArrayLike]) -> Tensors:
    """The first row of each, in a dtype that REST carries."""
    arrays = {}
    for name, value in example.items():
        array = np.asarray(value)
        dtype = {"f": "float32", "i": "int32", "u": "int32", "b": "bool"}.get(array.dtype.kind)
        if name in _MADE_IN_THE_GRAPH:
            raise InputError(f"example holds only the inputs but image and question; got {name!r}")
        if not (dtype and array.ndim and len(array)):
            raise InputError(f"example[{name!r}] must be a batch of numbers")
        arrays[name] = array[:1].astype(dtype)
    return arrays


def _image_size(model: keras.Model, backbone_path: list[int] | None) -> int:
    if size := wrapping.declared_image_size(model, backbone_path):
        return size
    raise InputError(
        f"{model.name} doesn't say what it takes: pass image_size=, or for a model of stored "
        "features, example={'features': a_batch_of_them}"
    )

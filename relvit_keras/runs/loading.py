"""Opening a run's `model.keras`, and telling afterwards which run a weight is from."""

from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from relvit_keras.errors import InputError, some_of
from relvit_keras.files import is_short_for
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.runs.folder import require_outside
from relvit_keras.runs.migrate import upgrade_model
from relvit_keras.settings import Settings

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run

_TRAINED_IN = "_relvit_run"  # On each weight, as a caller may build on any part of a model.


def load_saved(run: "Run") -> Any:
    from relvit_keras.backend.internals import skipping_random_kernels
    from relvit_keras.saving import load_model

    _require_own_classes(run)
    with nullcontext() if run.manifest.model.own_classes else skipping_random_kernels():
        model = load_model(run.folder.model, run.custom_objects, compile=False)
    if list(getattr(model, "labels", run.labels)) != run.labels:
        raise InputError(f"{run.folder.model}: its labels are not those in run.json")
    _restore_paths(model, run.settings)
    for encoder in (run.manifest.model.encoder, getattr(model, "encoder", None)):
        require_outside(getattr(encoder, "parser", run.settings.parser), run.folder.path)
    upgrade_model(model, run.manifest, run.folder.manifest)
    # A frozen weight has seen none of this run's rows, though it may have seen an ancestor's.
    for weight in model.weights if run.manifest.ancestors else model.trainable_weights:
        setattr(weight, _TRAINED_IN, run)
    return model


def _require_own_classes(run: "Run") -> None:
    import keras

    given = dict(run.custom_objects or {})
    names = run.manifest.model.own_classes
    if unknown := [n for n in names if not keras.saving.get_registered_object(n, given)]:
        raise InputError(
            f"{run.folder.path} holds a model with your own {some_of(unknown)}, and a run "
            "never imports code by itself. Name the module that defines it with --import "
            "MODULE; in Python, register the class with Keras or pass custom_objects="
        )


def runs_behind(*models: Any) -> list["Run"]:
    """Those that any of these models' weights were trained in, and loaded from."""
    weights = (weight for model in models for weight in getattr(model, "weights", ()))
    return list(dict.fromkeys(filter(None, (getattr(x, _TRAINED_IN, None) for x in weights))))


def _restore_paths(model: Any, settings: Settings) -> None:
    """`model.keras` holds only the names of the user's files, and `run.json` where they are."""
    from relvit_keras.backend.internals import all_layers
    from relvit_keras.models.backbone import Backbone
    from relvit_keras.models.text_encoder import TextEncoder

    def whole(name: str | None, path: str | None) -> Any:
        return path if name and path and is_short_for(name, path) else name

    for layer in all_layers(model):
        if isinstance(layer, Backbone):
            layer._source = whole(layer._source, settings.backbone)
        elif isinstance(layer, TextEncoder):
            layer.source = whole(layer.source, settings.text_encoder)
        elif isinstance(encoder := getattr(layer, "encoder", None), QuestionEncoder):
            layer.encoder = replace(encoder, parser=whole(encoder.parser, settings.parser))

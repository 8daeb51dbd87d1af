"""The table of task models. Importing this loads no backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

RECOGNITION, ANSWERING = "recognition", "answering"
_CLASSIFYING = ("head", "pooling", "factored_loss")
_ROUTED = ("max_words", "routing", "strength", "prune", "parser")


@dataclass(frozen=True)
class ModelKind:
    """One value of the `model` setting.

    Attributes:
        task: What it is for.
        class_name: In `relvit_keras.models`. None stands for a user's own model.
        arguments: The settings that its constructor takes, by the same names.
        rates: Its learning rate, for each preset. Those at the paper's size are the paper's.
    """

    name: str
    task: str
    class_name: str | None = None
    arguments: tuple[str, ...] = ()
    rates: Mapping[str, float] = field(default_factory=lambda: {"small": 1e-3, "paper": 1e-4})

    @property
    def model_class(self) -> Any:
        from relvit_keras import models

        return getattr(models, str(self.class_name))

    def options(self, settings: Any) -> dict[str, Any]:
        return {name: getattr(settings, name) for name in self.arguments}


KINDS = {
    kind.name: kind
    for kind in (
        ModelKind("classifier", RECOGNITION, "InteractionClassifier", _CLASSIFYING),
        ModelKind("mcan", ANSWERING, "MCAN", ("max_words", "pooling")),
        ModelKind("lr-capsule", ANSWERING, "LRCapsule", _ROUTED, {"small": 2e-3, "paper": 3e-4}),
        ModelKind("lr-mcan", ANSWERING, "RoutedMCAN", (*_ROUTED, "num_capsules", "pooling")),
        ModelKind("own-classifier", RECOGNITION),
        ModelKind("own-answerer", ANSWERING),
    )
}
MODELS = tuple(name for name, kind in KINDS.items() if kind.class_name)
ROUTED_MODELS = tuple(name for name, kind in KINDS.items() if "routing" in kind.arguments)


def models_for(task: str, own: bool = True) -> tuple[str, ...]:
    return tuple(
        name for name, kind in KINDS.items() if kind.task == task and (own or kind.class_name)
    )


def kind_of(model: Any, task: str) -> ModelKind:
    """The row of a task model. One that is not this package's is the user's own, for `task`."""
    ours = (KINDS[name] for name in MODELS if isinstance(model, KINDS[name].model_class))
    own = (kind for kind in KINDS.values() if kind.task == task and not kind.class_name)
    return next(ours, None) or next(own)

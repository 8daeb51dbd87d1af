"""The optimizer for a new head on a trained backbone."""

import keras

from relvit_keras.backend.fine_tuning import FineTuning


def fine_tuning_optimizer(
    learning_rate: float,
    backbone_learning_rate: float,
    steps: int,
    *,
    accumulate: int = 1,
    backbone: keras.Layer | None = None,
) -> keras.Optimizer:
    """Return an Adam optimizer with one learning rate for the backbone and another for the rest.

    A new head needs a high rate in a short run, and that rate would wreck a pretrained backbone.
    Both rates warm up over the first tenth of `steps`, and then fall to 0 along a cosine, so you
    get a warning if you train for longer. A callback that sets the rate, such as
    `ReduceLROnPlateau`, scales the rest of both schedules.

    Args:
        learning_rate: The peak rate for every weight outside the backbone.
        backbone_learning_rate: The peak rate for the backbone's weights.
        steps: The number of batches in the whole run.
        accumulate: Average the gradients of this many batches for each update.
        backbone: The sub-model that takes the lower rate. Leave it out for this package's models,
            for a model inside `RelViT`, and for one whose backbone is from `from_preset`.
    """
    optimizer = FineTuning((learning_rate, backbone_learning_rate), steps, accumulate)
    if backbone is not None:
        optimizer.follow(lambda: backbone.weights)
    return optimizer

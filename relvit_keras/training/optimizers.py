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
    """Adam at two rates, each warmed up over the first tenth of `steps`, then decayed by a cosine.

    A rate that a new head needs in a short run would wreck a trained backbone. Both rates end at 0,
    so it warns if you train for longer. A callback that sets the rates, such as
    `ReduceLROnPlateau`, scales the rest of their schedules.

    Args:
        learning_rate: The peak for every weight outside the backbone.
        backbone_learning_rate: The peak for the backbone's weights.
        steps: Batches in the whole run.
        accumulate: Average the gradients of this many batches for each update.
        backbone: The sub-model that takes the lower rate. Leave it out for this package's models,
            for a model inside `RelViT`, and for one whose backbone is from `from_preset`.
    """
    optimizer = FineTuning((learning_rate, backbone_learning_rate), steps, accumulate)
    if backbone is not None:
        optimizer.follow(lambda: backbone.weights)
    return optimizer

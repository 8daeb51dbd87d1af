"""Mean average precision and answer accuracy, as percentages."""

from typing import TYPE_CHECKING

from relvit_keras._lazy import lazy_exports

if TYPE_CHECKING:
    from relvit_keras.metrics.exact import average_precision, mean_average_precision
    from relvit_keras.metrics.streaming import AnswerAccuracy, MeanAveragePrecision

__all__ = ["AnswerAccuracy", "MeanAveragePrecision", "average_precision", "mean_average_precision"]
__getattr__ = lazy_exports(
    __name__,
    {
        "AnswerAccuracy": "streaming",
        "MeanAveragePrecision": "streaming",
        "average_precision": "exact",
        "mean_average_precision": "exact",
    },
)

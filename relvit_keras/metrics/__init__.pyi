from ._reexports import score_clevr as score_clevr
from ._reexports import score_gqa as score_gqa
from ._reexports import score_hico as score_hico
from ._reexports import score_vqa as score_vqa
from .exact import average_precision as average_precision
from .exact import mean_average_precision as mean_average_precision
from .streaming import AnswerAccuracy as AnswerAccuracy
from .streaming import MeanAveragePrecision as MeanAveragePrecision

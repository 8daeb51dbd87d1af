from ._reexports import Run as Run
from ._reexports import Settings as Settings
from .comparison import compare as compare
from .distribution import distribute as distribute
from .experiment import Experiment as Experiment
from .optimizers import fine_tuning_optimizer as fine_tuning_optimizer
from .recorder import RunRecorder as RunRecorder

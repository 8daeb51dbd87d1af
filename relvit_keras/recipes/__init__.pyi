from .flags import Flags as Flags
from .flags import add_settings as add_settings
from .recipe import Recipe as Recipe
from .study import Study as Study

"""Where prepared data is kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_path(name: str) -> Path:
    """A subfolder of `$RELVIT_CACHE`, or of the user's cache. All of it can be made again."""
    return Path(os.environ.get("RELVIT_CACHE") or user_cache_path("relvit-keras"), name)


def cache_folder(name: str) -> Path:
    """The same, made if it is not there."""
    (folder := cache_path(name)).mkdir(parents=True, exist_ok=True)
    return folder

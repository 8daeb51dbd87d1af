"""Where prepared data is kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    """A subfolder of `$RELVIT_CACHE`, or of the user's cache. All of it can be made again."""
    folder = Path(os.environ.get("RELVIT_CACHE") or user_cache_path("relvit-keras"), name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder

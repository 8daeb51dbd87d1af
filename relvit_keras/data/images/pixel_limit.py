"""Opening images up to this package's limit on pixels, which is above Pillow's own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO

from PIL import Image

from relvit_keras import limits

_LOCK = threading.Lock()


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """`Image.open`. The program's own `Image.MAX_IMAGE_PIXELS` would refuse a phone's photos."""
    with _our_limit() as theirs:
        picture = Image.open(file)
    with picture:
        limits.require_pixels(*picture.size)
        # Some decoders check again. So large an image is rare, and is best decoded alone anyway.
        with _our_limit() if theirs and picture.width * picture.height > theirs else nullcontext():
            yield picture


@contextmanager
def _our_limit() -> Iterator[int | None]:
    """Pillow takes its limit from nowhere but this global, which is put back at once."""
    with _LOCK:
        theirs = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = theirs and max(theirs, limits.PIXELS)
        try:
            yield theirs
        finally:
            Image.MAX_IMAGE_PIXELS = theirs

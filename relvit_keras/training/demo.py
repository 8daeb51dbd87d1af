"""The demo's scenes and settings."""

from pathlib import Path

from relvit_keras.data.scenes import draw_scenes
from relvit_keras.training.settings import Settings

_SIZE = 32


def prepare_demo(out: Path, quick: bool) -> tuple[Path, Settings]:
    """Draw the scenes into `out`. Returns their table, and how to train on it."""
    counts = {"train": 1920 if quick else 3840, "val": 192, "test": 384}
    settings = Settings(
        backbone="tiny",
        image_size=_SIZE,
        epochs=2 if quick else 10,
        learning_rate=1e-2,
        backbone_learning_rate=1.5e-3,
        # Colour tells the objects apart, and a crop could cut the dot off.
        skip_augmentations=("hue", "grey", "crop"),
    )
    return draw_scenes(out / "scenes", counts, _SIZE), settings

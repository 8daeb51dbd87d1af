"""Whether a run is cross-validated, or trains by epochs. This loads no backend."""

from relvit_keras.backbones.sources import SIGLIP, is_pretrained
from relvit_keras.data.tables.records import Table
from relvit_keras.errors import InputError
from relvit_keras.settings import Settings, filled_in, names_with
from relvit_keras.tasks.tables import task_of

_USUAL = 5


def with_folds(settings: Settings, table: Table, needs_epochs: bool) -> Settings:
    """Fill in `folds`, in settings that have their other defaults.

    Args:
        needs_epochs: Whether the caller brings something that only epochs would use.
    """
    given, has_own_val = settings.given, bool(table.val_split) and not table.made_val
    # A cross-validated run's own settings may be given again, with all that it filled in.
    is_stored = bool(given.get("folds")) and given.get("epochs") == 0
    of_epochs = [name for name in names_with(of_epochs=True) if name in given and not is_stored]
    is_possible = not needs_epochs and task_of(table).can_cross_validate(table, settings)
    if (folds := given.get("folds")) is None:
        is_named = "backbone" in given and is_pretrained(settings.backbone)
        is_usual = (is_named or settings.backbone == SIGLIP) and not (of_epochs or settings.recipe)
        if not (is_usual and is_possible):
            return settings
        folds = 1 if has_own_val else _USUAL
    elif not folds:
        return settings
    elif of_epochs:
        raise InputError(f"{of_epochs[0]} is for training by epochs, and folds trains by none")
    elif not is_possible:
        raise InputError(
            "folds needs a frozen backbone (trainable_blocks 0) that sees each image whole, and a "
            "table within the limits of a linear probe. It is for rk.train and `relvit train`, "
            "with no model, optimizer, loss or callbacks of your own. Beside other flags, it "
            f"also needs a --backbone, such as {SIGLIP}"
        )
    elif folds > 1 and has_own_val:
        raise InputError(
            f"{table.source} has {table.val_split!r} rows, which take the place of folds. Mark "
            "them as train, or leave folds out"
        )
    return filled_in(settings, folds=folds, epochs=0)

"""The backbone of a run that names none. This loads no backend."""

from relvit_keras.backbones import sources
from relvit_keras.data.tables.records import Table
from relvit_keras.settings import Settings, filled_in, names_with
from relvit_keras.tasks.tables import task_of


def with_backbone(settings: Settings, table: Table) -> Settings:
    """Frozen SigLIP 2, unless a setting says how to train: that is for DINOv2, which is smaller."""
    if settings.names_backbone:
        return settings
    if settings.asks_for_words:
        return filled_in(settings, backbone=sources.SIGLIP)
    if settings.given.keys() <= set(names_with(keeps_siglip=True)):
        return filled_in(settings, backbone=sources.SIGLIP, **task_of(table).on_siglip)
    return settings

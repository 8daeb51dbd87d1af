"""PVTv2, which KerasHub lacks."""

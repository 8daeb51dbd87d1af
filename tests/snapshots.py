"""A stopped run and an unbroken one, for the price of one training."""

import shutil
from contextlib import contextmanager

import pytest

from relvit_keras.training import RunRecorder


@contextmanager
def copied_after_one_epoch(folder, copy):
    """While the run in `folder` trains, `copy` gets what a kill before its second epoch leaves."""
    begin = RunRecorder.on_epoch_begin

    def copy_first(recorder, epoch, logs=None):
        if epoch == 1:
            shutil.copytree(folder, copy)
        begin(recorder, epoch, logs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunRecorder, "on_epoch_begin", copy_first)
        yield
    assert copy.exists()  # Or `--resume` would start a new run there, and prove nothing.

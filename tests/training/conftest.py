import io
import json
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest

from relvit_keras.cli.main import main
from tests.helpers import SHORT_FLAGS, train
from tests.snapshots import copied_after_one_epoch


@pytest.fixture(scope="package")
def untouched(scenes, tmp_path_factory):
    """A run of `SHORT_FLAGS` that nothing stopped."""
    folder = tmp_path_factory.mktemp("runs") / "untouched"
    with copied_after_one_epoch(folder, folder.with_name("unfinished")):
        return train(scenes, folder, *SHORT_FLAGS)


@pytest.fixture(scope="package")
def unfinished(untouched):
    """The same run, as it was after its first epoch."""
    return untouched.with_name("unfinished")


@pytest.fixture(scope="package")
def compared(scenes, tmp_path_factory):
    """Two variants and two seeds on a systematic split, scored with `--validation-only`.

    It has their `folder`, of which tests change only copies, the `command` without its `--out`,
    what `split` printed, and the `result`.
    """
    root = tmp_path_factory.mktemp("compared")
    table, folder = root / "split.jsonl", root / "study"

    def printed(*arguments):
        with redirect_stdout(io.StringIO()) as output:
            assert main(list(map(str, arguments))) == 0
        return output.getvalue()

    split = printed("split", scenes, "--out", table, "--pairs", "on:box")
    command = "compare", table, "--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 1
    command += "--aux", "none", "--seeds", 2
    command += "--variant", "slow", "--variant", "fast=--learning-rate 0.1"
    result = json.loads(printed(*command, "--out", folder, "--validation-only", "--json"))
    return SimpleNamespace(folder=folder, command=command, split=split, result=result)

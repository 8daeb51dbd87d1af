"""What a command does before, and without, its backend."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.backbones.checkpoints import save_checkpoint
from tests.helpers import ROOT, train

COMMANDS = """
import json, sys
from relvit_keras.cli.main import main
for arguments in json.loads(sys.argv[1]):
    print(main(arguments), "keras" in sys.modules)
"""


def fresh(*commands):
    """The lines that one new process printed, and its standard error."""
    given = json.dumps([list(map(str, command)) for command in commands])
    environment = {name: value for name, value in os.environ.items() if name[:3] != "TF_"}
    options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", COMMANDS, given], check=True, **options)
    return done.stdout.splitlines(), done.stderr


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("startup")
    save_checkpoint("siglip", folder)
    return train(scenes, folder / "run", "--backbone", folder, "--image-size", 32, "--epochs", 0)


def test_bad_arguments_load_no_backend(run, scenes, tmp_path):
    image = scenes.parent / "images/test_0000.png"
    (broken := tmp_path / "broken.png").write_text("broken")
    commands = [
        ["predict", run, image, "--top", 0],
        ["predict", run, image, "--question", "What is it?"],
        ["predict", run, image, "--labels", "a|a"],
        ["predict", run, broken],
        ["predict", tmp_path, image],
        ["embed", run, broken, "--out", tmp_path / "out.npy"],
        ["evaluate", run, tmp_path / "gone.csv"],
        ["calibrate", run, "--recall", 90],
        ["export", run, "--to", broken],
        ["export", run, "--to", tmp_path / "out", "--top", 0],
        ["report", run, tmp_path / "gone.csv"],
        ["train", scenes, "--out", run],
        ["train", scenes, "--out", tmp_path / "new", "--backbone", "tiny", "--epochs", 0],
        ["compare", scenes, "--out", tmp_path / "new", "--variant", "alone="],
    ]
    lines, errors = fresh(*commands)
    assert lines == ["1 False"] * len(commands), errors


def test_output_holds_only_the_result_and_errors_little_else(run, scenes, tmp_path):
    (module := tmp_path / "chatty.py").write_text("print('Hello')")
    image = scenes.parent / "images/test_0000.png"
    lines, errors = fresh(["predict", run, image, "--import", module, "--json"])
    assert lines.pop() == "0 True" and len(json.loads("".join(lines))) == 1
    unavoidable = re.compile(r"absl::InitializeLog|oneDNN custom operations are on")
    assert [line for line in errors.splitlines() if not unavoidable.search(line)] == ["Hello"]

"""The command for a GPU, against a made-up card."""

import pytest

from tests.helpers import ROOT


@pytest.fixture
def gpu_check(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("PATH", str(tmp_path))
    return __import__("gpu_check")


def test_it_says_when_there_is_no_gpu(gpu_check):
    with pytest.raises(SystemExit, match="no NVIDIA GPU"):
        gpu_check.main()


def test_it_goes_on_past_a_failure_and_names_the_card(gpu_check, tmp_path, monkeypatch, capsys):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Made-up card, 1 MiB, 1.0\n")
    tool.chmod(0o755)
    scripts = [name for check in gpu_check.checks(False, True) for name in check if "/" in name]
    assert len(scripts) == 7 and all((ROOT / name).exists() for name in scripts)
    sees = dict.fromkeys(gpu_check.BACKENDS, "exit(1)") | {"jax": "pass"}
    monkeypatch.setattr(gpu_check, "_SEES_A_GPU", sees)
    on_jax = "import os; assert os.environ['KERAS_BACKEND'] == 'jax'"
    monkeypatch.setattr(gpu_check, "checks", lambda *_: [["-c", "exit(1)"], ["-c", on_jax]])
    with pytest.raises(SystemExit) as stop:
        gpu_check.main()
    printed = capsys.readouterr().out
    assert stop.value.code and "Made-up card" in printed
    assert printed.count("FAILED") == printed.count("passed") == 1

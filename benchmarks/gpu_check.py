"""Run every test and benchmark that a GPU could change, on each backend that sees one.

python benchmarks/gpu_check.py
"""

import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from _timing import BACKENDS
from tabulate import tabulate

ROOT = Path(__file__).parent.parent
_SEES_A_GPU = {
    "tensorflow": "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')",
    "jax": "import jax; assert jax.default_backend() == 'gpu'",
    "torch": "import torch; assert torch.cuda.is_available()",
}


def checks(has_tensorflow: bool, has_baseline: bool) -> list[list[str]]:
    """Python's arguments for each. Tables are read through TensorFlow, on any backend."""
    folders = ["tests"] if has_tensorflow else ["tests/layers", "tests/losses", "tests/models"]
    # Resuming is exact only on a CPU, as a GPU's kernels are not deterministic.
    chosen = ["-m", "every_backend or slow_on", "-k", "not resum and not kill"]
    found = [
        ["-m", "pytest", "-q", "--suite", "all", *chosen, *folders],
        ["benchmarks/capsule_step.py"],
        ["benchmarks/many_classes.py"],
    ]
    if has_tensorflow:
        found.append(["-m", "pytest", "-q", "-k", "verify", "tests/serving/test_runs.py"])
    if not has_baseline:
        return [*found, ["benchmarks/relvit_step.py", "--alone"]]
    only = [] if has_tensorflow else ["--only", "step"]
    return [*found, ["benchmarks/relvit_step.py"], ["benchmarks/default_job.py", *only]]


def passes(arguments: list[str], environment: dict[str, str], quietly: bool = False) -> bool:
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=quietly)
    return not done.returncode


def main() -> None:
    if not shutil.which("nvidia-smi"):
        sys.exit("There is no nvidia-smi, so this machine has no NVIDIA GPU, or no driver for it.")
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    print(card := subprocess.run(query, capture_output=True, text=True).stdout.strip(), flush=True)
    if not all(map(find_spec, ("pytest", "torch", "transformers"))):
        sys.exit("The tests need the dev extra and PyTorch: see docs/performance.md#on-a-gpu.")
    seeing = [name for name in BACKENDS if passes(["-c", _SEES_A_GPU[name]], {}, quietly=True)]
    if not seeing:
        sys.exit(f"No backend sees the GPU, of {', '.join(BACKENDS)}. See docs/install.md.")
    has_baseline = "torch" in seeing
    rows = []
    for backend in seeing:
        for arguments in checks("tensorflow" in BACKENDS, has_baseline):
            start = time.perf_counter()
            # The tests' tolerances are for float32, and a GPU would use TF32 or bfloat16.
            exact = {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
            passed = passes(
                arguments, {"KERAS_BACKEND": backend} | (exact if "pytest" in arguments else {})
            )
            verdict = "passed" if passed else "FAILED"
            rows.append([backend, " ".join(arguments), verdict, round(time.perf_counter() - start)])
    print(card, tabulate(rows, ["backend", "python", "result", "seconds"]), sep="\n")
    if not has_baseline:
        print("PyTorch does not see the GPU, so nothing was compared with it.")
    sys.exit(any("FAILED" in row for row in rows))


if __name__ == "__main__":
    main()

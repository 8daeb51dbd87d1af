"""Steps timed in processes of their own, so that each has its own threads and peak of memory."""

import math
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil

BACKENDS = [name for name in ("tensorflow", "jax", "torch") if find_spec(name)]
DEFAULT_BACKEND = os.environ.get("KERAS_BACKEND") or BACKENDS[0]
_SECONDS_BETWEEN_LOOKS = 5  # A look at a worker takes long enough to slow the job.
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_trainer: Any = None


class Runner(ProcessPoolExecutor):
    """Holds the trainer `module.function(*arguments)`, whose `train(steps)` gives (seconds, loss).

    Attributes:
        warm_up: Seconds of the first two steps, which trace and compile.
        losses: Of those steps.
    """

    def __init__(self, backend: str, maker: str, *arguments: Any) -> None:
        super().__init__(1, get_context("spawn"))
        self.submit(_start, backend, maker, arguments).result()
        start = time.perf_counter()
        self.losses = [self.submit(_train, 1).result()[1] for _ in range(2)]
        self.warm_up = time.perf_counter() - start

    def seconds(self, steps: int) -> float:
        """For one step, as the mean of so many."""
        return self.submit(_train, steps).result()[0] / steps

    def facts(self) -> dict[str, Any]:
        return self.submit(_facts).result() | {"warm_up_seconds": self.warm_up}


def alternate(runners: Sequence[Runner], rounds: int, steps: int) -> list[float]:
    """Each one's median seconds a step. Taking turns spreads the machine's moods over all."""
    turns = [[runner.seconds(steps) for runner in runners] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


def require_same_device(baseline: Runner, package: Runner, backend: str) -> None:
    if ("gpu" in baseline.facts()) != ("gpu" in package.facts()):
        sys.exit(f"Only one of PyTorch and {backend} sees the GPU. Reinstall the other.")


def require_same_losses(baseline: Runner, package: Runner, tolerance: float) -> None:
    """The second loss also depends on the update, the teacher, the centres and the queues."""
    print(f"Losses: baseline {baseline.losses}, package {package.losses}", file=sys.stderr)
    pairs = zip(baseline.losses, package.losses, strict=True)
    if not all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
        sys.exit("The losses differ, so these are not the same step.")


def run_command(command: Sequence[object], **environment: str) -> tuple[float, int, str]:
    """Its seconds; its peak of resident memory, with what its workers add; and its output."""
    start, peak = time.perf_counter(), 0
    with TemporaryFile("w+") as output, ThreadPoolExecutor(1) as waiter:
        process = psutil.Popen(list(map(str, command)), stdout=output, env=os.environ | environment)
        ended = waiter.submit(os.wait4, process.pid, 0)
        while not wait([ended], _SECONDS_BETWEEN_LOOKS).done:
            with suppress(psutil.Error):  # It, or a worker, has just ended.
                workers = (one.memory_full_info().uss for one in process.children(recursive=True))
                peak = max(peak, process.memory_info().rss + sum(workers))
        seconds, (_, status, usage) = time.perf_counter() - start, ended.result()
        if status:
            sys.exit(f"{command} failed.")
        output.seek(0)
        return seconds, max(peak, usage.ru_maxrss * _RSS_UNIT), output.read()


def processor() -> str:
    described = Path("/proc/cpuinfo")
    name = described.exists() and re.search(r"model name\s*: (.*)", described.read_text())
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def _start(backend: str, maker: str, arguments: Sequence[Any]) -> None:
    global _trainer
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is for the results.
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Each would otherwise claim the whole GPU, which another runner shares.
    os.environ |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    import_module("relvit_keras")  # Before TensorFlow, as in a command: it switches oneDNN on.
    module, name = maker.split(".")
    _trainer = getattr(import_module(module), name)(*arguments)


def _train(steps: int) -> tuple[float, float]:
    return _trainer.train(steps)


def _facts() -> dict[str, Any]:
    """On a GPU the trainer gives that device's peak, in place of this process's."""
    return {"peak_bytes": peak_bytes()} | _trainer.facts()

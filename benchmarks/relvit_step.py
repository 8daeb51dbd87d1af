"""Time RelViT's reference step through `fit`, beside the same step in eager PyTorch.

python benchmarks/relvit_step.py [--all] [--alone] [--concepts] [--json]

The step is PVTv2-b2 at 224 px, batch 4, 600 concepts, queues of 10, relvit+esvit, symmetric, in
float32. On a GPU it is also timed with a batch of 16 in bfloat16.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from _reference import GFLOP_PER_ROW, Job
from _timing import (
    BACKENDS,
    DEFAULT_BACKEND,
    Runner,
    alternate,
    processor,
    require_same_device,
    require_same_losses,
)
from tabulate import tabulate

Contender = tuple[str, bool | str]  # A backend, and `jit_compile`.
DEFAULTS = (DEFAULT_BACKEND, "auto")
_SUFFIXES = {"auto": ", defaults", True: ", jit on", False: ", jit off"}


def race(job: Job, contenders: list[Contender], rounds: int) -> Iterator[dict[str, Any]]:
    """The baseline's results beside the first contender, then each contender's."""
    with Runner("torch", "_pytorch_step.Baseline", job) as baseline:
        on_gpu = "gpu" in baseline.facts()
        steps, tolerance = (20, 1e-2) if on_gpu else (4, 1e-3)  # A GPU multiplies in TF32.
        for index, (backend, jit) in enumerate(contenders):
            print(f"Compiling for {backend}, jit_compile={jit}", file=sys.stderr)
            with Runner(backend, "_keras_step.reference", job, jit) as package:
                require_same_device(baseline, package, backend)
                require_same_losses(baseline, package, 3e-2 if job.bfloat16 else tolerance)
                theirs, ours = alternate([baseline, package], rounds, steps)
                if not index:
                    yield result("PyTorch baseline", job, baseline, theirs, theirs)
                yield result(backend + _SUFFIXES[jit], job, package, ours, theirs)


def alone(job: Job, contenders: list[Contender], rounds: int) -> Iterator[dict[str, Any]]:
    for backend, jit in contenders:
        with Runner(backend, "_keras_step.reference", job, jit) as package:
            (seconds,) = alternate([package], rounds, 20 if "gpu" in package.facts() else 4)
            yield result(backend + _SUFFIXES[jit], job, package, seconds, None)


def result(
    name: str, job: Job, runner: Runner, seconds: float, other: float | None
) -> dict[str, Any]:
    return runner.facts() | {
        "name": name + f", batch {job.batch_size} in bfloat16" * job.bfloat16,
        "seconds": seconds,
        "gflop_per_second": GFLOP_PER_ROW * job.batch_size / seconds,
        "speedup": other and other / seconds,
        "losses": runner.losses,
    }


def concept_growth(job: Job, rounds: int) -> float:
    """How much longer a step takes with 6,000 concepts than with 60, as a fraction."""
    jobs = replace(job, concepts=60), replace(job, concepts=6000)
    backend, jit = DEFAULTS
    with (
        Runner(backend, "_keras_step.reference", jobs[0], jit) as few,
        Runner(backend, "_keras_step.reference", jobs[1], jit) as many,
    ):
        short, long = alternate([few, many], 2 * rounds, 4)
    print(f"A step takes {short:.3f} s with 60 concepts, and {long:.3f} s with 6,000.")
    return long / short - 1


def as_text(results: list[dict[str, Any]]) -> str:
    lines = [
        {
            "": found["name"],
            "s a step": f"{found['seconds']:.3f}",
            "GFLOP/s": f"{found['gflop_per_second']:.0f}",
            "speed-up": found["speedup"] and f"{found['speedup']:.2f}",
            "warm-up, s": f"{found['warm_up_seconds']:.0f}",
            "peak, GB": f"{found['peak_bytes'] / 1e9:.2f}",
            "dictionary, MB": f"{found['dictionary_bytes'] / 1e6:.0f}",
        }
        for found in results
    ]
    return tabulate(lines, "keys", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time RelViT's step beside eager PyTorch's.")
    parser.add_argument("--all", action="store_true", help="every backend, with and without XLA")
    parser.add_argument("--alone", action="store_true", help="without PyTorch's step beside it")
    parser.add_argument("--concepts", action="store_true", help="also 60 beside 6,000; needs 14 GB")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each one takes")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()

    contenders: list[Contender] = [DEFAULTS]
    if arguments.all:
        contenders += [(backend, jit) for backend in BACKENDS for jit in (True, False)]
    with TemporaryDirectory() as folder:
        job = Job(Path(folder))
        measure = alone if arguments.alone else race
        results = list(measure(job, contenders, arguments.rounds))
        summary = {"hardware": results[0].get("gpu") or processor()}
        if not arguments.alone:
            summary["speedup_over_pytorch"] = results[1]["speedup"]
        if "gpu" in results[0]:
            larger = replace(job, batch_size=16, bfloat16=True)
            results += measure(larger, contenders, arguments.rounds)
        print(summary["hardware"], as_text(results), sep="\n", flush=True)
        if arguments.concepts:
            summary["concept_growth"] = concept_growth(job, arguments.rounds)
    if arguments.json:
        print(json.dumps(summary | {"results": results}))


if __name__ == "__main__":
    main()

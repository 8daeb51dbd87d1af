"""Time the whole of `relvit train` with the paper's RelViT, beside the same job in PyTorch.

python benchmarks/default_job.py [TABLE] [--short] [--only job|steps] [--json]

The job fine-tunes DINOv2-small on 400 Stanford 40 photos at 112 px for 20 epochs, from an empty
cache, and scores 200 more. Three steps at 224 px are timed too, with no stored views.
`KERAS_BACKEND` picks the backend. Both sides use a GPU if there is one.
"""

import argparse
import csv
import json
import os
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from _reference import BATCH_SIZE, DINOV2, Job
from _timing import (
    DEFAULT_BACKEND,
    Runner,
    alternate,
    processor,
    require_same_device,
    require_same_losses,
    run_command,
)
from tabulate import tabulate

import relvit_keras as rk
from relvit_keras.backbones.sources import local_copy
from relvit_keras.data.images import digests
from relvit_keras.datasets.scenes import draw_scenes

JOB_SIZE, CLASSES = 112, 40
# Photos of each class, and epochs.
FULL, SHORT = ({"train": 9, "val": 1, "test": 5}, 20), ({"train": 2, "val": 1, "test": 1}, 10)
STEPS: dict[str, dict[str, Any]] = {
    "RelViT, float32": {},
    "RelViT, bfloat16": {"bfloat16": True},
    "No auxiliary loss, float32": {"guided": False},
}


def write_table(source: Path, counts: dict[str, int], path: Path) -> Path:
    """The first photos of each class. The validation ones follow the training ones."""
    photos = defaultdict(list)
    for row in rk.data.load_table(source).records:
        photos[row.labels[0], row.split == "test"].append(os.path.abspath(row.image))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "labels", "split"])
        for (label, is_test), images in photos.items():
            splits = [name for name, count in counts.items() for _ in range(count)]
            splits = [name for name in splits if (name == "test") == is_test]
            writer.writerows(zip(images, [label] * len(splits), splits, strict=False))
    return path


def race_jobs(table: Path, epochs: int, seed: int, folder: Path) -> list[dict[str, Any]]:
    """PyTorch's results, and the package's."""
    # Neither waits for a download, nor for a cold disk.
    weights = local_copy(f"hf://{DINOV2}", with_weights=True) / "model.safetensors"
    digests([str(weights), *(row.image for row in rk.data.load_table(table).records)])
    script = Path(__file__).with_name("_pytorch_job.py")
    ours = ["-m", "relvit_keras", "train", table, "--out", folder / "run", "--aux", "relvit"]
    ours += ["--aux-projection", "mlp"]
    ours += ["--framing", "crop", "--mirror"]  # As the PyTorch job augments its images.
    commands = {
        "PyTorch": [script, table, folder / "pytorch", JOB_SIZE, epochs, seed],
        DEFAULT_BACKEND: [
            *ours,
            "--image-size",
            JOB_SIZE,
            "--epochs",
            epochs,
            "--seed",
            seed,
            "--json",
        ],
    }
    results = []
    for name, command in commands.items():
        seconds, peak, output = run_command(
            [sys.executable, *command],
            RELVIT_CACHE=str(folder / "cache"),
            KERAS_BACKEND=DEFAULT_BACKEND,
        )
        score = json.loads(output)["test"]["map"]
        results.append({"name": name, "seconds": seconds, "peak_bytes": peak, "test_map": score})
    return results


def race_step(name: str, job: Job, rounds: int) -> dict[str, Any]:
    with (
        Runner("torch", "_pytorch_tuning.baseline", job) as baseline,
        Runner(DEFAULT_BACKEND, "_keras_step.default", job) as package,
    ):
        require_same_device(baseline, package, DEFAULT_BACKEND)
        gpu = baseline.facts().get("gpu")
        require_same_losses(baseline, package, 3e-2 if job.bfloat16 else 1e-2 if gpu else 1e-3)
        theirs, ours = alternate([baseline, package], rounds, 20 if gpu else 1)
    return {
        "name": name,
        "seconds": ours,
        "pytorch_seconds": theirs,
        "speedup": theirs / ours,
        "gpu": gpu,
    }


def find_photos(given: Path | None, folder: Path) -> Path:
    usual = Path(os.environ.get("RELVIT_TEST_DATA", "."), "data/stanford40/table.csv")
    if given or usual.exists():
        return given or usual
    print("No table of Stanford 40 is given, so the job trains on drawn scenes.", file=sys.stderr)
    return draw_scenes(folder / "scenes", {"train": 1500, "test": 600}, size=256)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the default job beside PyTorch's.")
    parser.add_argument("table", nargs="?", type=Path, help="Stanford 40's, with test rows")
    parser.add_argument("--short", action="store_true", help="120 photos, 10 epochs, smaller steps")
    parser.add_argument("--only", choices=("job", "steps"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()

    counts, epochs = SHORT if arguments.short else FULL
    jobs, steps, summary = [], [], {}
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if arguments.only != "steps":
            table = write_table(find_photos(arguments.table, folder), counts, folder / "table.csv")
            theirs, ours = jobs = race_jobs(table, epochs, arguments.seed, folder)
            summary = {"speedup_over_pytorch": theirs["seconds"] / ours["seconds"]}
            print(tabulate(jobs, "keys", floatfmt=".1f", intfmt=","))
            print(f"The speed-up is {summary['speedup_over_pytorch']:.2f}.\n", flush=True)
        if arguments.only != "job":
            rounds, batch_size = (1, 4) if arguments.short else (3, BATCH_SIZE)
            job = Job(folder, batch_size, concepts=CLASSES, classes=CLASSES)
            steps = [race_step(name, replace(job, **own), rounds) for name, own in STEPS.items()]
            print(tabulate(steps, "keys", floatfmt=".2f"))
    print(hardware := (steps and steps[0]["gpu"]) or processor())
    if arguments.json:
        print(json.dumps({"hardware": hardware, "jobs": jobs, "steps": steps} | summary))


if __name__ == "__main__":
    main()

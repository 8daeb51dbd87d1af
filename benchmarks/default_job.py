"""Time the jobs that users run, each beside the same job in PyTorch.

python benchmarks/default_job.py [TABLE] [--only default|step|views] [--json]

- default: `relvit train TABLE` on 400 Stanford 40 photos, from its start to the printed score.
- step: one step of RelViT on the whole of ViT-Tiny, with 16 images of 224 px.
- views: RelViT's learned heads on DINOv2 at 112 px for 20 epochs, from stored views. PyTorch
  augments anew and runs the frozen blocks in every epoch.

The jobs start from an empty cache. `KERAS_BACKEND` picks the backend. Both sides use any GPU.
"""

import argparse
import csv
import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from _reference import BATCH_SIZE, Job
from _timing import (
    BACKENDS,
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
from relvit_keras.backbones.sources import DINOV2, SIGLIP, local_copy
from relvit_keras.data.images import digests
from relvit_keras.datasets.scenes import draw_scenes

CLASSES, VIEWS_SIZE, VIEWS_EPOCHS = 40, 112, 20
# GFLOP of the matrix products that each job needs. A backward pass takes twice a forward one's.
DEFAULT_WORK = 400 * 35.4 + 120 * 11.0  # The photos, and the labels under three prompts.
STEP_WORK = BATCH_SIZE * (7 * 2.51 + 3 * 0.08)  # Two student passes, the teacher, and the cosines.
# A block takes 0.236 on one image. Ten are frozen, and see 3,120 views; two see all of the rest.
VIEWS_WORK = 0.236 * (10 * 3120 + 2 * (7 * 352 + 40) * VIEWS_EPOCHS + 2 * 600)
_Rows = list[dict[str, Any]]
# The best rate that oneDNN reaches, in GFLOP/s.
_MATMUL = """
import sys, timeit, relvit_keras, tensorflow as tf
x = tf.cast(tf.random.normal((4096, 4096)), sys.argv[1])
print(2 * 4096**3 / 1e9 / min(timeit.repeat(lambda: (x @ x)[0, 0].numpy(), number=1, repeat=4)))
"""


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


def timed_job(command: list[Any], table: Path, backbone: str, split: str) -> dict[str, Any]:
    # It waits for no download, nor for a cold disk.
    weights = local_copy(backbone, with_weights=True) / "model.safetensors"
    digests([str(weights), *(row.image for row in rk.data.load_table(table).records)])
    environment = {"RELVIT_CACHE": mkdtemp(dir=table.parent), "KERAS_BACKEND": DEFAULT_BACKEND}
    seconds, peak, output = run_command([sys.executable, *command], **environment)
    return {"seconds": seconds, "peak, GB": peak / 1e9, "mAP": json.loads(output)[split]["map"]}


def race_default(photos: Path, folder: Path) -> _Rows:
    table, rows = write_table(photos, {"train": 10}, folder / "default.csv"), []
    script = Path(__file__).with_name("_pytorch_default.py")
    for flags in ([], ["--features-dtype", "float32"]):
        run = Path(mkdtemp(dir=folder))
        train = ["-m", "relvit_keras", "train", table, "--out", run, "--json", *flags]
        ours = timed_job(train, table, SIGLIP, "val")
        dtype = (rk.load_run(run).settings.features_dtype or "float32").removeprefix("mixed_")
        theirs = timed_job([script, table, run / "pytorch", dtype], table, SIGLIP, "val")
        rows += _beside("default", dtype, DEFAULT_WORK, ours, theirs)
        if dtype == "float32":
            break
    return rows


def race_step(_: Path, folder: Path) -> _Rows:
    job = Job(folder, BATCH_SIZE, concepts=CLASSES, classes=CLASSES)
    with (
        Runner("torch", "_pytorch_vit.baseline", job) as baseline,
        Runner(DEFAULT_BACKEND, "_keras_step.vit_tiny", job) as package,
    ):
        require_same_device(baseline, package, DEFAULT_BACKEND)
        gpu = baseline.facts().get("gpu")
        require_same_losses(baseline, package, 1e-2 if gpu else 1e-3)
        seconds = alternate([package, baseline], 3, 20 if gpu else 2)
        peaks = [side.facts()["peak_bytes"] / 1e9 for side in (package, baseline)]
    sides = [{"seconds": s, "peak, GB": peak} for s, peak in zip(seconds, peaks, strict=True)]
    return [row | {"GPU": gpu} for row in _beside("step", "float32", STEP_WORK, *sides)]


def race_views(photos: Path, folder: Path) -> _Rows:
    table = write_table(photos, {"train": 9, "val": 1, "test": 5}, folder / "views.csv")
    train = ["-m", "relvit_keras", "train", table, "--out", folder / "views", "--json"]
    train += ["--aux", "relvit", "--aux-projection", "mlp", "--dtype", "float32"]
    train += ["--image-size", VIEWS_SIZE, "--epochs", VIEWS_EPOCHS]
    train += ["--framing", "crop", "--mirror"]  # As the PyTorch job augments its images.
    script = Path(__file__).with_name("_pytorch_job.py")
    theirs = [script, table, folder / "pytorch", VIEWS_SIZE, VIEWS_EPOCHS, 0]
    sides = [timed_job(command, table, DINOV2, "test") for command in (train, theirs)]
    return _beside("views", "float32", VIEWS_WORK, *sides)


def _beside(job: str, dtype: str, work: float, ours: Any, theirs: Any) -> _Rows:
    more = {"speed-up": theirs["seconds"] / ours["seconds"]}
    if "tensorflow" in BACKENDS:
        rate = float(run_command([sys.executable, "-c", _MATMUL, dtype])[2])
        more |= {"GFLOP/s": rate, "share of that, %": 100 * work / ours["seconds"] / rate}
    return [
        {"job": job, "in": DEFAULT_BACKEND, "dtype": dtype} | ours | more,
        {"job": job, "in": "plain PyTorch", "dtype": dtype} | theirs,
    ]


def find_photos(given: Path | None, folder: Path) -> Path:
    usual = Path(os.environ.get("RELVIT_TEST_DATA", "."), "data/stanford40/table.csv")
    if given or usual.exists():
        return given or usual
    print("No table of Stanford 40 is given, so the job trains on drawn scenes.", file=sys.stderr)
    scenes = draw_scenes(folder / "scenes", {"train": 1500, "test": 600}, size=256)
    header, *rows = scenes.read_text().splitlines()
    # As many classes as Stanford 40 has, so that the jobs take as much work.
    lines = (re.sub(",.*,", f",class {n % CLASSES},", row) for n, row in enumerate(rows))
    scenes.write_text("\n".join([header, *lines]))
    return scenes


def main() -> None:
    races = {"default": race_default, "step": race_step, "views": race_views}
    parser = argparse.ArgumentParser(description="Time the usual jobs beside PyTorch's.")
    parser.add_argument("table", nargs="?", type=Path, help="Stanford 40's, with test rows")
    parser.add_argument("--only", choices=list(races))
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()

    rows = []
    with TemporaryDirectory() as temporary:
        photos = find_photos(arguments.table, folder := Path(temporary))
        for name in [arguments.only] if arguments.only else races:
            rows += races[name](photos, folder)
    print(tabulate(rows, "keys", floatfmt=".2f"), processor(), sep="\n")
    if arguments.json:
        print(json.dumps({"processor": processor(), "rows": rows}))


if __name__ == "__main__":
    main()

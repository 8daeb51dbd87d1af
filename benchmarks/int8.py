"""A classifier's ONNX export in int8, beside the one in float32 and the run itself.

python benchmarks/int8.py RUN [--out FOLDER]

Each export scores the run's test photos, from their files. Then `relvit predict` takes one photo,
from the start of its process, and the best of three times counts.
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from _timing import processor, run_command
from tabulate import tabulate

import relvit_keras as rk
from relvit_keras.runs.onnx_export import OnnxExport
from relvit_keras.runs.quantization import measure

RELVIT = sys.executable, "-m", "relvit_keras"

parser = argparse.ArgumentParser(description="Compare an int8 export with a float32 one.")
parser.add_argument("run", type=Path, help="a run of the classifier, with test rows")
parser.add_argument("--out", type=Path, help="keep the exports here, and use those that are")
flags, temporary = parser.parse_args(), TemporaryDirectory()
run = rk.load_run(flags.run)
rows = run.rows.rows("test")


def one_photo(path: Path) -> float:
    return min(run_command([*RELVIT, "predict", path, rows[0].image])[0] for _ in range(3))


found = []
for name, options in {"float32": [], "int8": ["--quantize", "int8"]}.items():
    if not (folder := Path(flags.out or temporary.name, name)).exists():
        run_command([*RELVIT, "export", flags.run, "--to", folder, "--format", "onnx", *options])
    export, start = OnnxExport(file := folder / "1/model.onnx"), time.perf_counter()
    score = measure(run, export, rows, name).score
    rate = len(rows) / (time.perf_counter() - start)
    found.append([name, file.stat().st_size / 1e6, score, rate, one_photo(folder)])
found.append(["the run", None, None, None, one_photo(flags.run)])
headers = ["", "MB", f"mAP on {len(rows):,} photos", "Photos a second", "Seconds for one photo"]
print(tabulate(found, headers, floatfmt=".2f"), processor(), sep="\n")

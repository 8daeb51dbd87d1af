"""How often `Run.explain` peaks on the one thing that decides a drawn scene's label.

python benchmarks/heat_maps.py [--scenes N] [--picture docs/heat-maps.png]
"""

import argparse
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import binary_fill_holes

import relvit_keras as rk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--scenes", type=int, default=24, help="To explain.")
parser.add_argument("--picture", help="Draw the first six maps in this file.")
flags = parser.parse_args()

figure = Figure((9, 1.75), layout="constrained")
panels, hits, chances = iter(figure.subplots(1, 6)), [], []
with TemporaryDirectory() as folder:
    table = rk.data.load_table(
        rk.data.draw_scenes(folder, {"train": 48, "test": flags.scenes}, 224)
    )
    # Only the object is left in the label, so the white dot decides nothing.
    rows = (replace(x, labels=(x.labels[0].partition(":")[2],), concepts=()) for x in table.records)
    run = rk.train(replace(table, records=tuple(rows)), f"{folder}/run")
    for row in run.rows.rows("test"):
        pixels, heat = rk.data.prepare_image(row.image, 224), run.explain(row.image, row.labels[0])
        thing = binary_fill_holes(np.ptp(pixels, axis=2) > 60)  # All else is grey or white.
        hits.append(thing.flat[heat.argmax()])
        chances.append(thing.mean())
        if panel := next(panels, None):
            panel.imshow(pixels / 255)
            panel.contour(heat, [0.5, 0.8], colors="gold", linewidths=[1, 2])
            best = run.predict(row.image)[0]["predictions"][0]
            panel.set_title(f"{best['label']} {best['score']:.2f}")
            panel.set_axis_off()
print(f"On the thing in {sum(hits)} of {len(hits)} scenes. Chance is {np.mean(chances):.0%}.")
if flags.picture:
    figure.savefig(flags.picture, dpi=100)

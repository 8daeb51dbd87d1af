"""What `relvit train --aux-projection mlp` does, as a PyTorch script with none of this package.

python benchmarks/_pytorch_job.py TABLE OUT IMAGE_SIZE EPOCHS SEED
"""

import csv
import json
import math
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _pytorch_relvit import DEVICE
from _pytorch_tuning import Tuner
from _reference import BATCH_SIZE
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss
from torch.utils.data import DataLoader, Dataset

_PENALTIES = (1000, 300, 100, 30, 10, 3, 1, 0.3)


class Photos(Dataset):
    def __init__(self, rows: list[tuple[Path, int]], size: int, training: bool) -> None:
        self.rows, self.size, self.training = rows, size, training

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        path, label = self.rows[index]
        picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        if not self.training:
            return np.array(ImageOps.fit(picture, (self.size, self.size))), label
        side = min(picture.size) * random.uniform(0.8, 1)
        views = np.stack([self._view(picture) for _ in range(2)])
        return np.array(self._crop(picture, side, side)), views, np.array([label]), label

    def _crop(self, picture: Image.Image, width: float, height: float) -> Image.Image:
        width, height = min(width, picture.width), min(height, picture.height)
        left, top = (random.uniform(0, n) for n in (picture.width - width, picture.height - height))
        box = left, top, min(left + width, picture.width), min(top + height, picture.height)
        crop = picture.resize((self.size, self.size), Image.Resampling.BICUBIC, box)
        return ImageOps.mirror(crop) if random.random() < 0.5 else crop

    def _view(self, picture: Image.Image) -> Any:
        area = picture.width * picture.height * random.uniform(0.2, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        view = self._crop(picture, math.sqrt(area * aspect), math.sqrt(area / aspect))
        if random.random() < 0.8:
            for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                view = change(view).enhance(random.uniform(0.6, 1.4))
            hue, *rest = view.convert("HSV").split()
            turned = Image.fromarray(np.asarray(hue) + np.uint8(random.randint(-25, 25) % 256))
            view = Image.merge("HSV", [turned, *rest]).convert("RGB")
        if random.random() < 0.2:
            view = view.convert("L").convert("RGB")
        if random.random() < 0.5:
            view = view.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2) * self.size / 224))
        return np.asarray(view)


def features(tuner: Tuner, loader: DataLoader) -> tuple[Any, Any]:
    parts = [(tuner.features(images), labels) for images, labels in loader]
    return torch.cat([part for part, _ in parts]), torch.cat([part for _, part in parts]).numpy()


@torch.no_grad()
def score(tuner: Tuner, loader: DataLoader) -> float:
    found, labels = features(tuner, loader)
    scores = tuner.classifier(found).log_softmax(-1).cpu().numpy()
    return 100 * float(average_precision_score(np.eye(scores.shape[1])[labels], scores))


@torch.no_grad()
def fit_probe(tuner: Tuner, train: DataLoader, val: DataLoader) -> None:
    norm, linear = tuner.classifier
    (x, y), (held_out, truth) = (
        (norm(found).cpu().numpy(), labels)
        for found, labels in (features(tuner, loader) for loader in (train, val))
    )
    probe, least = LogisticRegression(max_iter=200, warm_start=True), math.inf
    for penalty in _PENALTIES:
        probe.set_params(C=1 / penalty).fit(x, y)
        if (loss := log_loss(truth, probe.predict_proba(held_out), labels=probe.classes_)) > least:
            break
        least = loss
        linear.weight.copy_(torch.from_numpy(probe.coef_))
        linear.bias.copy_(torch.from_numpy(probe.intercept_))


def main(table: Path, out: Path, size: int, epochs: int, seed: int) -> None:
    torch.manual_seed(seed)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    names = sorted({row["labels"] for row in rows})

    def loader(split: str, training: bool = False) -> DataLoader:
        own = [(Path(r["image"]), names.index(r["labels"])) for r in rows if r["split"] == split]
        # Off a GPU the blocks keep every core busy, so one worker is all that can help.
        workers = training * (4 if DEVICE == "cuda" else 1)
        options = {"num_workers": workers, "persistent_workers": training, "drop_last": training}
        return DataLoader(Photos(own, size, training), BATCH_SIZE, training, **options)

    train, val = loader("train", training=True), loader("val")
    tuner = Tuner(len(names), size, len(train) * epochs)
    fit_probe(tuner, loader("train"), val)
    out.mkdir()
    best = score(tuner, val)
    torch.save(tuner.state_dict(), out / "best.pt")
    with torch.no_grad():
        for weight in tuner.classifier[1].parameters():
            weight *= 0.1
    for epoch in range(epochs):
        loss = sum(tuner.step(*batch) for batch in train) / len(train)
        if (found := score(tuner, val)) > best:
            best = found
            torch.save(tuner.state_dict(), out / "best.pt")
        state = tuner.state_dict(), tuner.optimizer.state_dict(), tuner.dictionary.queues
        torch.save(state, out / "last.pt")
        print(f"Epoch {epoch + 1}  loss {loss:.4g}  val_map {found:.4g}", file=sys.stderr)
    tuner.load_state_dict(torch.load(out / "best.pt"))
    print(json.dumps({split: {"map": score(tuner, loader(split))} for split in ("val", "test")}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))

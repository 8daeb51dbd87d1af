"""What `relvit train TABLE` does, as a PyTorch script with none of this package.

python benchmarks/_pytorch_default.py TABLE OUT float32|bfloat16
"""

import csv
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

SIGLIP = "google/siglip2-base-patch16-224"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = ("a photo of {}.", "a photo of a {}.", "a person {}")
PENALTIES = (10_000, 3000, 1000, 300, 100, 30, 10, 3, 1, 0.3, 0.1, 0.01)


class Photos(Dataset):
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        picture = ImageOps.exif_transpose(Image.open(self.paths[index])).convert("RGB")
        return np.array(picture.resize((224, 224), Image.Resampling.BICUBIC))


@torch.no_grad()
def embed(paths: list[str], names: list[str], dtype: Any) -> tuple[Any, list[Any]]:
    """Unit vectors of the photos, and scaled ones of the labels under each prompt."""
    transformers.logging.disable_progress_bar()
    model = transformers.SiglipModel.from_pretrained(SIGLIP, dtype=dtype).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SIGLIP)
    loader = DataLoader(Photos(paths), 16, num_workers=4 * (DEVICE == "cuda"))
    pixels = (batch.to(DEVICE).permute(0, 3, 1, 2).to(dtype) / 127.5 - 1 for batch in loader)
    photos = torch.cat([model.vision_model(batch).pooler_output for batch in pixels])
    texts = []
    for prompt in PROMPTS:
        sentences = [prompt.format(name.replace("_", " ")) for name in names]
        ids = tokenizer(sentences, padding="max_length", max_length=64, return_tensors="pt")
        vectors = model.text_model(ids.input_ids.to(DEVICE)).pooler_output.float()
        texts.append(functional.normalize(vectors) * model.logit_scale.float().exp())
    return functional.normalize(photos.float()), texts


def fit(head: Any, inputs: Any, offsets: Any, labels: Any, penalty: float) -> None:
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=200, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Any:
        optimizer.zero_grad()
        value = functional.cross_entropy(offsets + head(inputs), labels, reduction="sum")
        (value := value + penalty / 2 * head.weight.square().sum()).backward()
        return value

    optimizer.step(loss)


def new_head(inputs: Any, offsets: Any) -> Any:
    head = torch.nn.Linear(inputs.shape[1], offsets.shape[1], device=DEVICE)
    for weight in head.parameters():
        torch.nn.init.zeros_(weight)
    return head


def cross_validate(inputs: Any, offsets: Any, labels: Any) -> tuple[float, float, Any]:
    """The least held-out loss, its penalty, and the out-of-fold logits under that."""
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(inputs, labels.cpu()))
    heads, best = [new_head(inputs, offsets) for _ in folds], (math.inf, math.nan, offsets)
    for penalty in PENALTIES:
        logits = offsets.clone()
        for head, (fitted, held) in zip(heads, folds, strict=True):
            fit(head, inputs[fitted], offsets[fitted], labels[fitted], penalty)
            logits[held] += head(inputs[held]).detach()
        if (loss := functional.cross_entropy(logits, labels).item()) > best[0]:
            break
        best = loss, penalty, logits
    return best


def main(table: Path, out: Path, dtype: str) -> None:
    rows = list(csv.DictReader(table.read_text().splitlines()))
    names = sorted({row["labels"] for row in rows})
    labels = torch.tensor([names.index(row["labels"]) for row in rows], device=DEVICE)
    photos, texts = embed([row["image"] for row in rows], names, getattr(torch, dtype))
    texts.append(torch.zeros_like(texts[0]))
    inputs = (photos - photos.mean(0)) / photos.std(0) * photos.var(0).sum().sqrt()
    trials = [(*cross_validate(inputs, photos @ text.T, labels), text) for text in texts]
    _, penalty, logits, text = min(trials, key=lambda trial: trial[0])
    fit(head := new_head(inputs, logits), inputs, photos @ text.T, labels, penalty)
    out.mkdir()
    torch.save((head.state_dict(), photos.mean(0), photos.std(0), text), out / "head.pt")
    truth, ranks = np.eye(len(names))[labels.cpu()], logits.log_softmax(1).cpu()
    print(json.dumps({"val": {"map": 100 * average_precision_score(truth, ranks)}}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])

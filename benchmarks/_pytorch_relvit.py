"""RelViT's parts in ordinary eager PyTorch, for the baselines. None of this package is in them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from _reference import QUEUE_SIZE, Job
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def use_fast_gpu_kernels() -> None:
    """TensorFlow and JAX do both unasked."""
    if DEVICE == "cuda":
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True


def normalized(pixels: Any) -> Any:
    """(B, H, W, 3) from 0 to 255, as `transformers` takes it."""
    pixels = pixels.float()
    return ((pixels / 255 - pixels.new_tensor(MEAN)) / pixels.new_tensor(STD)).permute(0, 3, 1, 2)


class Heads(nn.ModuleList):
    """The global projection head, and the local one."""

    def __init__(self, width: int) -> None:
        super().__init__(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            for _ in range(2)
        )

    def forward(self, tokens: Any) -> tuple[Any, Any]:
        return self[0](tokens.amax(1)).float(), self[1](tokens).float()


class Dictionary:
    def __init__(self, concepts: int, tokens: int, width: int) -> None:
        self.queues = torch.zeros(concepts, QUEUE_SIZE, tokens, width, device=DEVICE)
        self.writes = [0] * concepts
        self.rng = np.random.default_rng(0)

    def exchange(self, own: Any, concepts: list[int]) -> Any:
        """Read for every row of `own`, and write its first rows, one for each concept."""
        retrieved = own.clone()
        for row, concept in enumerate(concepts * (len(own) // len(concepts))):
            if filled := min(self.writes[concept], QUEUE_SIZE):
                chances = np.arange(filled, 0, -1)
                age = self.rng.choice(filled, p=chances / chances.sum())
                retrieved[row] = self.queues[concept, (self.writes[concept] - 1 - age) % QUEUE_SIZE]
        for row, concept in enumerate(concepts):
            self.queues[concept, self.writes[concept] % QUEUE_SIZE] = own[row]
            self.writes[concept] += 1
        return retrieved


def distil(tokens: Any, logits: Any, source: Any, teacher_heads: Heads, centers: Any) -> Any:
    """The global loss and the local one, summed. It moves the `centers`."""
    with torch.no_grad():
        pooled, local = teacher_heads(source)
        similarity = functional.normalize(tokens, dim=-1) @ functional.normalize(source, dim=-1).mT
        matched = local.take_along_dim(similarity.argmax(-1, keepdim=True), dim=1)
        wanted = [
            ((teacher - center) / 0.04).softmax(-1)
            for teacher, center in zip((pooled, matched), centers, strict=True)
        ]
        centers.lerp_(torch.stack([pooled.mean(0), local.mean((0, 1))]), 0.1)
    return sum(
        -(target * (student / 0.1).log_softmax(-1)).sum(-1).mean()
        for student, target in zip(logits, wanted, strict=True)
    )


class Timed:
    """What a `Runner` holds: `step(images, views, concepts, targets)` on a job's rows."""

    def __init__(self, job: Job, step: Callable[..., Any], *heads: nn.Module) -> None:
        """The first weights of the `heads` go to the job's folder, for the package's side."""
        self.job, self.step, self.done = job, step, 0
        arrays = [weight.detach().cpu().numpy().T for head in heads for weight in head.parameters()]
        np.savez(job.folder / "heads.npz", *arrays)

    def train(self, steps: int) -> tuple[float, float]:
        inputs, targets = self.job.rows(steps, self.done)
        self.done += steps
        columns = [torch.from_numpy(array) for array in (*inputs.values(), targets)]
        batches = zip(*(column.split(self.job.batch_size) for column in columns), strict=True)
        start = time.perf_counter()
        loss = float(sum(self.step(*batch) for batch in batches)) / steps
        return time.perf_counter() - start, loss

    def facts(self) -> dict[str, Any]:
        if DEVICE != "cuda":
            return {}
        return {
            "gpu": torch.cuda.get_device_name(),
            "peak_bytes": torch.cuda.max_memory_allocated(),
        }

"""The baseline of RelViT's step with the dictionary projection, on the whole of ViT-Tiny."""

import copy
import json
from typing import Any

import numpy as np
import torch
import transformers
from _pytorch_relvit import DEVICE, Dictionary, Timed, use_fast_gpu_kernels
from _reference import EPSILON, QUEUE_SIZE, RATES, SIZE, VIT_TINY, Job
from safetensors.numpy import load_file, save_file
from torch import nn
from torch.nn import functional

from relvit_keras.backbones import sources, timm_vit

_TOKENS = 1024


def load_vit(job: Job) -> Any:
    """`transformers` has timm's ViT under other names."""
    source = sources.local_copy(VIT_TINY, with_weights=True)
    config = timm_vit.translated_config(VIT_TINY, json.loads((source / "config.json").read_text()))
    weights = timm_vit.translated_weights(VIT_TINY, load_file(source / "model.safetensors"), 12)
    (job.folder / "config.json").write_text(json.dumps(config))
    save_file(weights, job.folder / "model.safetensors")
    transformers.logging.disable_progress_bar()
    return transformers.ViTModel.from_pretrained(job.folder, add_pooling_layer=False)


def cosines(vectors: Any, keys: Any) -> Any:
    mean = keys.mean(0)
    return functional.normalize(vectors - mean, dim=-1) @ functional.normalize(keys - mean).T


class Tuner(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        use_fast_gpu_kernels()
        self.vit = load_vit(job)
        self.teacher = copy.deepcopy(self.vit).requires_grad_(False)
        width = self.vit.config.hidden_size
        self.classifier = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, job.classes))
        self.to(DEVICE)
        self.dictionary = Dictionary(job.concepts, (SIZE // 16) ** 2, width)
        self.pooled = torch.zeros(job.concepts, QUEUE_SIZE, width, device=DEVICE)
        groups = zip((self.classifier, self.vit), RATES, strict=True)
        self.optimizer = torch.optim.Adam(
            [{"params": part.parameters(), "lr": rate} for part, rate in groups],
            eps=EPSILON,
            fused=True,
        )

    def step(self, images: Any, views: Any, concepts: Any, targets: Any) -> Any:
        pixels = torch.cat([images, views[:, 1]]).to(DEVICE).permute(0, 3, 1, 2) / 127.5 - 1
        with torch.no_grad():
            own = self.teacher(pixels[: len(images)]).last_hidden_state[:, 1:]
        tokens, student = self.vit(pixels).last_hidden_state.chunk(2)
        logits = self.classifier(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=-1))
        loss = functional.cross_entropy(logits, targets.to(DEVICE))
        loss = loss + self._auxiliary_loss(student[:, 1:], own, concepts[:, 0].tolist())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.teacher.parameters()], [*self.vit.parameters()], 0.003)
        return loss.detach()

    def _auxiliary_loss(self, student: Any, own: Any, concepts: list[int]) -> Any:
        writes = np.array(self.dictionary.writes)
        owners, places = np.nonzero(np.arange(QUEUE_SIZE) < writes[:, None])
        if count := len(owners):
            steps, turn = np.arange(_TOKENS), writes.sum()
            entry, token = (steps * count // _TOKENS + turn) % count, steps + turn // count
            keys = self.dictionary.queues[owners[entry], places[entry], token % own.shape[1]]
        else:
            keys = own.new_zeros(_TOKENS, own.shape[2])
        pooled = self.pooled[owners, places]
        target = self.dictionary.exchange(own, concepts)
        for concept, summary in zip(concepts, own.amax(1), strict=True):
            self.pooled[concept, writes[concept] % QUEUE_SIZE] = summary
            writes[concept] += 1

        with torch.no_grad():
            nearest = (student @ functional.normalize(target, dim=-1).mT).argmax(-1, keepdim=True)
            wanted = (cosines(target.take_along_dim(nearest, dim=1), keys) / 0.07).softmax(-1)
        loss = -(wanted * (cosines(student, keys) / 0.1).log_softmax(-1)).sum(-1).mean()
        if not count:
            return loss
        positives = own.new_tensor(np.equal.outer(concepts, owners))
        shares = positives / positives.sum(1, keepdim=True).clamp(min=1)
        return loss + functional.cross_entropy(cosines(student.amax(1), pooled) / 0.1, shares)


def baseline(job: Job) -> Timed:
    torch.manual_seed(0)
    tuner = Tuner(job)
    return Timed(job, tuner.step, tuner.classifier)

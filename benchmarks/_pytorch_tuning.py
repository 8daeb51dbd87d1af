"""DINOv2's last blocks, fine-tuned with the paper's RelViT in ordinary eager PyTorch."""

import copy
import math
from typing import Any

import torch
import transformers
from _pytorch_relvit import (
    DEVICE,
    Dictionary,
    Heads,
    distil,
    normalized,
    use_fast_gpu_kernels,
)
from _reference import DINOV2, EPSILON, RATES, TRAINABLE_BLOCKS
from torch import nn
from torch.nn import functional


class Tuner(nn.Module):
    """The frozen blocks see a step's images in one pass, and the teacher has no copy of them."""

    def __init__(self, classes: int, size: int, updates: int) -> None:
        super().__init__()
        use_fast_gpu_kernels()
        transformers.logging.disable_progress_bar()
        vit = transformers.Dinov2Model.from_pretrained(DINOV2)
        blocks, width = vit.encoder.layer, vit.config.hidden_size
        self.frozen = nn.Sequential(vit.embeddings, *blocks[:-TRAINABLE_BLOCKS])
        self.frozen.requires_grad_(False)
        self.tail = nn.Sequential(*blocks[-TRAINABLE_BLOCKS:], vit.layernorm)
        self.classifier = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, classes))
        self.heads = Heads(width)
        self.teacher = copy.deepcopy(nn.ModuleList([self.tail, self.heads])).requires_grad_(False)
        self.to(DEVICE)
        self.dictionary = Dictionary(classes, (size // vit.config.patch_size) ** 2, width)
        self.centers = torch.zeros(2, width, device=DEVICE)
        self.updates, self.done = updates, 0

        groups = [*self.classifier.parameters(), *self.heads.parameters()], self.tail.parameters()
        self.optimizer = torch.optim.Adam(
            [{"params": group, "lr": rate} for group, rate in zip(groups, RATES, strict=True)],
            eps=EPSILON,
            fused=True,
        )
        self.rates = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._warm_cosine)

    def pooled(self, tokens: Any) -> Any:
        tokens = self.tail(tokens)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=-1).float()

    @torch.no_grad()
    def features(self, images: Any) -> Any:
        return self.pooled(self.frozen(normalized(images.to(DEVICE))))

    def step(self, images: Any, views: Any, concepts: Any, targets: Any) -> Any:
        pixels = torch.cat([images, views[:, 0], views[:, 1]])
        self.optimizer.zero_grad()
        with torch.no_grad():
            main, *pair = self.frozen(normalized(pixels.to(DEVICE))).split(len(images))
        loss = functional.cross_entropy(self.classifier(self.pooled(main)), targets.to(DEVICE))
        loss.backward()
        self._add_gradient_of(added := 0.1 * self._auxiliary_loss(pair[0], pair[1], concepts))
        self.optimizer.step()
        self.rates.step()
        self.done += 1
        self._move_teacher()
        return (loss + added).detach()

    def _auxiliary_loss(self, first: Any, second: Any, concepts: Any) -> Any:
        with torch.no_grad():
            own = self.teacher[0](first)[:, 1:].float()
            retrieved = self.dictionary.exchange(own, concepts[:, 0].tolist())
        tokens = self.tail(second)[:, 1:].float()
        return distil(tokens, self.heads(tokens), retrieved, self.teacher[1], self.centers)

    def _add_gradient_of(self, loss: Any) -> None:
        """The adaptive schedule: on the backbone, none at first, and then a tenth of the task's."""
        tail = list(self.tail.parameters())
        task = [weight.grad for weight in tail]
        self.tail.zero_grad()
        loss.backward()
        norms = [nn.utils.get_total_norm(some) for some in (task, [w.grad for w in tail])]
        share = 0.1 * (self.done >= 0.15 * self.updates)
        scale = (share * norms[0] / norms[1].clamp(min=1e-30)).clamp(max=1)
        for weight, gradient in zip(tail, task, strict=True):
            weight.grad.mul_(scale).add_(gradient)

    @torch.no_grad()
    def _move_teacher(self) -> None:
        student = [*self.tail.parameters(), *self.heads.parameters()]
        rate = min(max(10 / self.updates, 0.001), 0.1)
        torch._foreach_lerp_([*self.teacher.parameters()], student, rate)

    def _warm_cosine(self, step: int) -> float:
        if step < (warm_up := self.updates // 10):
            return (1 + step) / (1 + warm_up)
        return (1 + math.cos(math.pi * min(1, (step - warm_up) / (self.updates - warm_up)))) / 2

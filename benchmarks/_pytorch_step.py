"""The baseline of the reference step: RelViT on PVTv2, in ordinary eager PyTorch."""

import copy
from typing import Any

import torch
import transformers
from _pytorch_relvit import (
    DEVICE,
    Dictionary,
    Heads,
    Timed,
    distil,
    normalized,
    use_fast_gpu_kernels,
)
from _reference import CLASSES, DROP_PATH, EPSILON, LEARNING_RATE, Job
from torch import nn
from torch.nn import functional

WIDTH, TOKENS = 512, 49


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.PvtV2Config(
            depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 320, WIDTH], drop_path_rate=DROP_PATH
        )
        self.backbone = transformers.PvtV2Model(config)
        self.heads = Heads(WIDTH)

    def forward(self, pixels: Any) -> Any:
        return self.backbone(normalized(pixels)).last_hidden_state.flatten(2).transpose(1, 2)


class Baseline(Timed):
    def __init__(self, job: Job) -> None:
        torch.manual_seed(0)
        use_fast_gpu_kernels()
        self.student = Network()
        self.classifier = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES))
        super().__init__(job, self._step, self.classifier, self.student.heads)
        transformers.logging.disable_progress_bar()
        self.student.backbone.save_pretrained(job.folder)
        self.student.to(DEVICE).train()
        self.classifier.to(DEVICE)
        self.teacher = copy.deepcopy(self.student).eval().requires_grad_(False)
        weights = [*self.student.parameters(), *self.classifier.parameters()]
        self.optimizer = torch.optim.AdamW(
            weights, LEARNING_RATE, eps=EPSILON, weight_decay=0, fused=True
        )
        self.dictionary = Dictionary(job.concepts, TOKENS, WIDTH)
        self.centers = torch.zeros(2, 2, WIDTH, device=DEVICE)  # By source, then by head.

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"dictionary_bytes": self.dictionary.queues.nbytes}

    def _step(self, images: Any, views: Any, concepts: Any, targets: Any) -> Any:
        images, views, targets = (tensor.to(DEVICE) for tensor in (images, views, targets))
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.job.bfloat16):
            with torch.no_grad():
                own = self.teacher(torch.cat([views[:, 0], views[:, 1]])).float()
                retrieved = self.dictionary.exchange(own, concepts[:, 0].tolist())
            tokens = self.student(torch.cat([images, views[:, 1], views[:, 0]])).float()
            main, tokens = tokens[: len(images)], tokens[len(images) :]
            loss = functional.binary_cross_entropy_with_logits(
                self.classifier(main.amax(1)).float(), targets, pos_weight=targets.new_tensor(10)
            )
            logits = self.student.heads(tokens)
            for source, centers in zip((retrieved, own), self.centers, strict=True):
                loss = loss + 0.1 * distil(tokens, logits, source, self.teacher.heads, centers)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.teacher.parameters()], [*self.student.parameters()], 0.001)
        return loss.detach()

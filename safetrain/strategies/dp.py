"""One process that spreads each micro-batch over all visible GPUs."""

from functools import partial
from typing import Any

import torch
from torch import nn

from safetrain.config.schema import Config
from safetrain.findings import Finding, usage_error
from safetrain.strategies.base import ComputeTerms, Terms
from safetrain.strategies.ddp import Ddp
from safetrain.strategies.hardware import Hardware
from safetrain.strategies.replicas import replicate
from safetrain.tasks.core.batch import Batch


class Dp(Ddp):
    @classmethod
    def check_config(cls, config: Config, hardware: Hardware) -> list[Finding]:
        if hardware.world.size > 1:
            raise usage_error(
                f"strategy=dp is one process, and {hardware.world.size} ranks were started", "strategy=ddp"
            )
        if len(hardware.replicas) > 1:
            return []
        return [Finding("one-device", "note", "strategy=dp found fewer than two GPUs, so it runs on one device")]

    def _terms(self, model: nn.Module, compute: ComputeTerms, batch: Batch) -> Terms:
        """Each replica returns sums, so parts with unequal numbers of rows or targets need no correction."""
        parts = batch.split(len(self.hardware.replicas))
        # The fast paths are verified in evaluation mode, on rows that have to share a pass.
        if len(parts) == 1 or not model.training:
            return super()._terms(model, compute, batch)

        def run(replica: nn.Module, part: Batch) -> Terms:
            with self.autocast():
                return compute(replica, part)

        numbers = list(range(len(parts)))
        calls: list[Any] = [partial(run, replica) for replica in replicate(model, numbers)]
        placed = [(part.to(device),) for part, device in zip(parts, self.hardware.replicas, strict=False)]
        results = nn.parallel.parallel_apply(calls, placed, devices=numbers)
        return {name: torch.stack([r[name].to(self.hardware.device) for r in results]).sum() for name in results[0]}

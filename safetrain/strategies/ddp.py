"""A whole model on each rank: one process, or DistributedDataParallel."""

import math
from contextlib import nullcontext

from torch import Tensor

from safetrain.config.schema import Config
from safetrain.models.hub import HfModel
from safetrain.strategies.accelerator import new_accelerator
from safetrain.strategies.base import ComputeTerms, Engine, MakeOptimizer, Terms, set_lr, share_of_loss
from safetrain.strategies.hardware import Hardware
from safetrain.tasks.batch import Batch


class Ddp(Engine):
    def __init__(self, model: HfModel, make_optimizer: MakeOptimizer, hardware: Hardware, config: Config) -> None:
        super().__init__(model, make_optimizer, hardware, config)
        self._accelerator = new_accelerator(hardware)
        self._wrapped = self._accelerator.prepare_model(model)
        self._optimizer = self._accelerator.prepare_optimizer(make_optimizer(model.parameters()))

    def accumulate(self, compute: ComputeTerms, batch: Batch, totals: Terms, last: bool) -> Tensor:
        with nullcontext() if last else self._accelerator.no_sync(self._wrapped):
            loss = share_of_loss(self._terms(compute, batch), totals)
            # DDP averages gradients over the ranks, and the step wants their sum.
            self._accelerator.backward(loss * self.hardware.world.size)
        return loss.detach()

    def _terms(self, compute: ComputeTerms, batch: Batch) -> Terms:
        return compute(self._wrapped, self.placed(batch))

    def update(self, lr: float) -> float:
        limit = self.config.train.max_grad_norm or math.inf
        norm = float(self._accelerator.clip_grad_norm_(self.model.parameters(), limit))
        set_lr(self._optimizer, lr)
        # The loss scaler skips an overflowed step itself, and has to see it in order to lower the scale.
        if math.isfinite(norm) or self._accelerator.scaler is not None:
            self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)
        return norm

    @property
    def loss_scale(self) -> float | None:
        scaler = self._accelerator.scaler
        return None if scaler is None else float(scaler.get_scale())

    def close(self) -> None:
        self._accelerator.free_memory()

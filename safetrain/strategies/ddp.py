"""A whole model on each rank: one process, or DistributedDataParallel."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from safetrain.config.schema import Config
from safetrain.models.hub import HfModel
from safetrain.strategies.accelerator import new_accelerator
from safetrain.strategies.base import (
    ComputeTerms,
    Engine,
    MakeOptimizer,
    Terms,
    Totals,
    clip,
    norm_of,
    set_lr,
    share_of_loss,
)
from safetrain.strategies.hardware import Hardware
from safetrain.strategies.tables import average_gradient, lookup_tables
from safetrain.tasks.batch import Batch


class _Exchange(nn.Module):
    """What DDP wraps. A backward pass through it has DDP sum whatever gradients the model has gathered.

    So no micro-batch is a collective: ranks may run unequal numbers of them, and one that runs out of memory in the
    middle of a backward pass can still meet the others. The price is that the sum does not overlap the backward pass.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.anchor = model, nn.Parameter(torch.zeros(1))

    def forward(self) -> Tensor:
        return self.anchor.sum() * 0


class Ddp(Engine):
    def __init__(self, model: HfModel, make_optimizer: MakeOptimizer, hardware: Hardware, config: Config) -> None:
        super().__init__(model, make_optimizer, hardware, config)
        self._accelerator = new_accelerator(hardware)
        # Between GPUs, finding the touched rows would cost a wait for the device, and sending all of them little.
        self._tables = lookup_tables(model) if hardware.world.size > 1 and hardware.device.type == "cpu" else []
        apart = set(self._tables)
        rest = nn.ParameterList(each for each in model.parameters() if each not in apart) if apart else model
        self._exchange = self._accelerator.prepare_model(_Exchange(rest))
        for table in self._tables:
            dist.broadcast(table.data, 0)  # As DDP does for the rest.
        self.optimizer = make_optimizer(model.parameters())
        self._scaler = self._accelerator.scaler
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def accumulate(self, compute: ComputeTerms, batch: Batch, totals: Totals, last: bool) -> Tensor:
        loss = share_of_loss(self._terms(compute, batch), totals)
        # DDP averages gradients over the ranks, and the step wants their sum.
        self._accelerator.backward(loss * self.hardware.world.size)
        return loss.detach()

    def _terms(self, compute: ComputeTerms, batch: Batch) -> Terms:
        with self.autocast():
            return compute(self.model, self.placed(batch))

    def exchange(self) -> None:
        if self.hardware.world.size > 1:
            self._exchange().backward()
        for table in self._tables:
            average_gradient(table)

    def update(self, lr: float) -> float:
        if self._scaler is not None:
            self._scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self._trained if parameter.grad is not None]
        norm = float(norm_of(gradients))
        if math.isfinite(norm):
            clip(gradients, norm, self.config.train.max_grad_norm)
            set_lr(self.optimizer, lr)
            self.optimizer.step()
        if self._scaler is not None:
            # A norm can overflow where no single gradient has, and the scale must fall all the same.
            self._scaler.update(None if math.isfinite(norm) else self._scaler.get_scale() / 2)
        self.optimizer.zero_grad(set_to_none=True)
        return norm

    @property
    def loss_scale(self) -> float | None:
        return None if self._scaler is None else float(self._scaler.get_scale())

    @property
    def scaler_state(self) -> dict[str, float]:
        state = {} if self._scaler is None else self._scaler.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]} if state else {}

    def restore_scaler(self, state: Mapping[str, float]) -> None:
        given = {"scale": state["scale"], "_growth_tracker": int(state["good_steps"])}
        self._scaler.load_state_dict(self._scaler.state_dict() | given)

    def close(self) -> None:
        self.optimizer.state.clear()
        del self._exchange, self._accelerator

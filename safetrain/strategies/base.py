"""What the step needs from a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from safetrain.config.schema import Config
from safetrain.findings import Finding
from safetrain.models.hub import HfModel
from safetrain.strategies.hardware import Hardware
from safetrain.tasks.batch import Batch

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
Terms = dict[str, Tensor]
ComputeTerms = Callable[[Any, Batch], Terms]


class Engine(ABC):
    """A model and its optimizer, placed on the devices. Every rank calls every method, in the same order."""

    # Each rank holds only a part of the training state.
    shards_state: ClassVar[bool] = False
    # Forward or backward passes are collectives, so all ranks must run equally many.
    in_lockstep: ClassVar[bool] = False

    def __init__(self, model: HfModel, make_optimizer: MakeOptimizer, hardware: Hardware, config: Config) -> None:
        """`model` is on the CPU, with the same weights on every rank."""
        self.model, self.hardware, self.config = model, hardware, config

    @classmethod
    def vet(cls, config: Config, hardware: Hardware) -> list[Finding]:
        """What can be said against these settings before anything is loaded."""
        return []

    @abstractmethod
    def accumulate(self, compute: ComputeTerms, batch: Batch, totals: Terms, last: bool) -> Tensor:
        """Forward and backward for one micro-batch; returns its share of the step's loss.

        Each term is divided by its total weight over the whole step, and gradients are summed over ranks.
        """

    @abstractmethod
    def update(self, lr: float) -> float:
        """Clip, step and clear. Returns the norm before clipping; if that is not finite, no weight has changed."""

    @property
    def loss_scale(self) -> float | None:
        """Under fp16. While it is above 1, an infinite gradient is only the scale finding its level."""
        return None

    def placed(self, batch: Batch) -> Batch:
        return batch.to(self.hardware.device)

    def autocast(self) -> torch.autocast:
        hardware = self.hardware
        return torch.autocast(hardware.device.type, hardware.half_dtype, enabled=hardware.half_dtype is not None)

    def unused_parameters(self) -> list[str]:
        """Those that the micro-batches since the last update gave no gradient."""
        return [name for name, each in self.model.named_parameters() if each.requires_grad and each.grad is None]

    def set_training(self, training: bool) -> None:
        self.model.train(training)
        for module in self._batch_norms:
            if module.affine and not module.weight.requires_grad:
                module.eval()  # A frozen backbone's statistics stay too, and an adapter could not save them.
            elif not training and self.hardware.world.size > 1:
                for statistic in module.buffers():
                    dist.broadcast(statistic, 0)  # Each rank scores the model that rank 0 exports.

    @cached_property
    def _batch_norms(self) -> list[Any]:
        return batch_norms(self.model)

    def whole_state(self, frozen_too: bool = True) -> dict[str, Tensor]:
        """On rank 0, copies of the weights and buffers in main memory, gathered one at a time. Tied ones stay one."""
        state, copies = self.model.state_dict(keep_vars=True), {}
        state = {n: p for n, p in state.items() if frozen_too or p.requires_grad or not isinstance(p, nn.Parameter)}
        for part in state.values():
            if id(part) not in copies:
                gathered = self.whole(part).detach()
                copies[id(part)] = gathered.to("cpu", copy=True) if self.hardware.world.is_main else torch.empty(0)
        return {name: copies[id(part)] for name, part in state.items()}

    def whole(self, part: Tensor) -> Tensor:
        """A weight or buffer, with every rank's shard of it."""
        return part

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks, on the device."""
        values = values.to(self.hardware.device)
        if self.hardware.world.size > 1:
            dist.all_reduce(values)
        return values

    def close(self) -> None:  # noqa: B027
        """Let go of the devices' memory, so that another engine can be built."""


def batch_norms(model: nn.Module) -> list[Any]:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return [module for module in model.modules() if isinstance(module, kinds)]


def share_of_loss(terms: Terms, totals: Terms) -> Tensor:
    return torch.stack([term / totals[name].where(totals[name] > 0, 1) for name, term in terms.items()]).sum()


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr

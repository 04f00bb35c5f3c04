"""What the step needs from a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from safetrain.config.schema import Config
from safetrain.models.hub import HfModel
from safetrain.strategies.hardware import Hardware
from safetrain.tasks.batch import Batch

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
Terms = dict[str, Tensor]
ComputeTerms = Callable[[Any, Batch], Terms]


class Engine(ABC):
    """A model and its optimizer, placed on the devices. Every rank calls every method, in the same order."""

    name: ClassVar[str]

    def __init__(self, model: HfModel, hardware: Hardware, config: Config) -> None:
        self.model, self.hardware, self.config = model, hardware, config

    @abstractmethod
    def accumulate(self, compute: ComputeTerms, batch: Batch, totals: Terms, last: bool) -> Tensor:
        """Forward and backward for one micro-batch; returns its share of the step's loss.

        Each term is divided by its total weight over the whole step, and gradients are summed over ranks.
        """

    @abstractmethod
    def update(self, lr: float) -> float:
        """Clip, step and clear. Returns the norm before clipping; if that is not finite, no weight has changed."""

    @abstractmethod
    def discard(self) -> None:
        """Clear the gradients without a step."""

    @abstractmethod
    def autocast(self) -> AbstractContextManager[Any]: ...

    @property
    def absorbs_overflow(self) -> bool:
        """Whether an infinite gradient is loss scaling at work, which the next step corrects."""
        return False

    def unused_parameters(self) -> list[str]:
        """Those that the micro-batches since the last update gave no gradient."""
        return [name for name, each in self.model.named_parameters() if each.requires_grad and each.grad is None]

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks, on the device."""
        values = values.to(self.hardware.device)
        if self.hardware.world.size > 1:
            dist.all_reduce(values)
        return values

    def close(self) -> None:  # noqa: B027
        """Let go of the devices' memory, so that another engine can be built."""


def share_of_loss(terms: Terms, totals: Terms) -> Tensor:
    return torch.stack([term / totals[name].clamp(min=1) for name, term in terms.items()]).sum()

"""Waiting for collectives, and counting them."""

import torch.distributed as dist
from torch import Tensor

from safetrain import library_internals


def read(values: Tensor) -> list[float]:
    """Copies numbers to the host.

    An NCCL collective returns at once, so this is where a rank on a GPU waits for the others. The watchdog knows a
    rank that is in this package to be waiting.
    """
    return values.tolist()


def collectives_started() -> int:
    """Counts the collectives that this rank has started. The rank that the others wait for has started the fewest."""
    group = dist.group.WORLD
    return 0 if group is None else library_internals.collectives_started(group)

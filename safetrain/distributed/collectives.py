"""Waiting for collectives, and counting them."""

import torch.distributed as dist
from torch import Tensor


def read(values: Tensor) -> list[float]:
    """Copies numbers to the host.

    An NCCL collective returns at once, so this is where a rank on a GPU waits for the others. The watchdog knows a
    rank that is in this package to be waiting.
    """
    return values.tolist()


def collectives_started() -> int:
    """Counts the collectives that this rank has started. The rank that the others wait for has started the fewest."""
    group = dist.group.WORLD
    # torch has no public name for this count.
    return 0 if group is None else int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]

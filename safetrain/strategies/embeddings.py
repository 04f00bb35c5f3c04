"""Summing the gradient of a lookup table over ranks. A step touches few of its rows, so only those travel."""

from collections import Counter

import torch
import torch.distributed as dist
from torch import nn


def untied_embeddings(model: nn.Module) -> list[nn.Parameter]:
    """The trained ones. A table that is tied to a head has a gradient in every row, and does not count."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    return [each for each in weights if isinstance(each, nn.Parameter) and each.requires_grad and uses[each] == 1]


def average_gradient(embedding: nn.Parameter) -> None:
    """As DDP would: the mean over ranks, and no gradient where no rank has one."""
    marks = torch.zeros(len(embedding) + 1, dtype=torch.uint8)
    if embedding.grad is not None:
        marks[:-1] = (embedding.grad.amax(dim=1) != 0) | (embedding.grad.amin(dim=1) != 0)
        marks[-1] = 1
    dist.all_reduce(marks, dist.ReduceOp.MAX)
    if not marks[-1]:
        return
    if embedding.grad is None:
        embedding.grad = torch.zeros_like(embedding)
    places = marks[:-1].nonzero()[:, 0]
    rows = embedding.grad[places] / dist.get_world_size()
    dist.all_reduce(rows)
    embedding.grad[places] = rows

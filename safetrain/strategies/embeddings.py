"""The gradients of lookup tables on a CPU. A step touches few of their rows, so only those are added and sent."""

from collections import Counter

import torch
import torch.distributed as dist
from torch import Tensor, nn


def trained_embeddings(model: nn.Module) -> list[nn.Parameter]:
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    return [each for each in weights if isinstance(each, nn.Parameter) and each.requires_grad]


def untied_embeddings(model: nn.Module) -> list[nn.Parameter]:
    """The trained ones. A table that is tied to a head has a gradient in every row, and does not count."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [each for each in trained_embeddings(model) if uses[each] == 1]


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


class SparseLookups:
    """Adds each pass's rows to a table's gradient, where torch would fill and add a whole new matrix.

    `.grad` is still dense, and None until a step reaches the table.
    """

    def __init__(self, model: nn.Module, weight: nn.Parameter) -> None:
        self._weight = weight
        self._gradient: Tensor | None = None
        self._hook = weight.register_hook(self._on_gradient)
        self._modules = [each for each in model.modules() if isinstance(each, nn.Embedding) and each.weight is weight]
        for module in self._modules:
            module.sparse = not module.scale_grad_by_freq

    def _on_gradient(self, gradient: Tensor | None) -> None:
        """Gives a sparse gradient a dense one to be added to. That of a tied table arrives dense already."""
        if gradient is not None and gradient.is_sparse and self._weight.grad is None:
            if self._gradient is None:
                self._gradient = torch.empty_like(self._weight)
            self._weight.grad = self._gradient.zero_()

    def close(self) -> None:
        for module in self._modules:
            module.sparse = False
        self._hook.remove()
        self._gradient = None

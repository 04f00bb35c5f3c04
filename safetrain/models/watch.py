"""Watching a forward pass: every table lookup is recorded and bounds-checked, and heavy arithmetic is skipped.

A TorchFunctionMode sees lookups that module hooks miss, such as the position tables of BART, Marian and OPT.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The copy stops at a tensor of this many elements. Tables are read before the arithmetic that gets this large.
_LARGEST_RESULT = 1 << 27

_SELECTS = (torch.gather, Tensor.gather, torch.index_select, Tensor.index_select)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)


@dataclass(frozen=True)
class Lookup:
    """`table` is None for a tensor that the model computed and so has no name."""

    table: str | None
    size: int
    lowest: int
    highest: int


class OverrunError(IndexError):
    def __init__(self, lookup: Lookup) -> None:
        index = lookup.highest if lookup.highest >= lookup.size else lookup.lowest
        super().__init__(f"index {index} overruns {lookup.table or 'a table'}, which has {lookup.size} rows")
        self.lookup = lookup


class TooLargeError(Exception):
    """The pass was sound as far as it went, and going on would cost too much memory."""


class Watch(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str]) -> None:
        """`names` maps the id() of each parameter and buffer to what findings call it."""
        super().__init__()
        self.lookups: list[Lookup] = []
        self._names = names
        self._last_layer: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}

        def argument(position: int, name: str, default: Any = None) -> Any:
            return args[position] if position < len(args) else kwargs.get(name, default)

        if func is F.embedding:
            indices, table = argument(0, "input"), argument(1, "weight")
            self._look(self._names.get(id(table)), len(table), indices)
            return _zeros((*indices.shape, table.shape[1]))
        if func is F.cross_entropy and not (target := argument(1, "target")).is_floating_point():
            scores = argument(0, "input")
            counted = target[target != kwargs.get("ignore_index", -100)]
            self._look(self._last_layer, scores.shape[1 if scores.dim() > 1 else 0], counted)
            return _zeros(target.shape if kwargs.get("reduction") == "none" else ())
        if func in _SELECTS:
            table = argument(0, "input")
            self._look(self._names.get(id(table)), table.shape[argument(1, "dim")], argument(2, "index"))
        elif func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].dtype in (torch.int64, torch.int32):
            self._look(self._names.get(id(args[0])), len(args[0]), args[1].where(args[1] >= 0, -args[1] - 1))
        elif (shape := self._shape_of_arithmetic(func, argument)) is not None:
            return _zeros(shape)
        return func(*args, **kwargs)

    def _look(self, table: str | None, size: int, indices: Tensor) -> None:
        if indices.numel():
            lookup = Lookup(table, size, int(indices.min()), int(indices.max()))
            self.lookups.append(lookup)
            if lookup.lowest < 0 or lookup.highest >= size:
                raise OverrunError(lookup)

    def _shape_of_arithmetic(self, func: Callable[..., Any], argument: Callable[..., Any]) -> Sequence[int] | None:
        if func is F.linear:
            inputs, weight = argument(0, "input"), argument(1, "weight")
            self._last_layer = self._names.get(id(weight))
            return (*inputs.shape[:-1], weight.shape[0]) if inputs.shape[-1] == weight.shape[-1] else None
        if func is torch.addmm:
            return _product(argument(1, "mat1"), argument(2, "mat2"))
        if func in _PRODUCTS:
            return _product(argument(0, "input"), argument(1, "other"))
        if func is F.scaled_dot_product_attention:
            query, key, mask = argument(0, "query"), argument(1, "key"), argument(3, "attn_mask")
            if mask is not None:
                torch.broadcast_shapes(mask.shape, (*query.shape[:-1], key.shape[-2]))
            return (*query.shape[:-1], argument(2, "value").shape[-1])
        return None


def _product(left: Tensor, right: Tensor | None) -> Sequence[int] | None:
    """None where the real operation should run, to give its result or its error."""
    if right is None or min(left.dim(), right.dim()) < 2 or left.shape[-1] != right.shape[-2]:
        return None
    if not left.is_floating_point():
        return None
    return (*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])


def _zeros(shape: Sequence[int]) -> Tensor:
    if math.prod(shape) > _LARGEST_RESULT:
        raise TooLargeError
    # numpy's zeros cost nothing until they are touched, and most of these never are.
    return torch.from_numpy(np.zeros(tuple(shape), np.float32))

"""Which of a batch's inputs each tensor of a forward pass was computed from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from safetrain.library_internals import base_of_view

# Operations by name. These keep every value as it is.
_KEEPING = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach", "to", "cpu", "cuda"}
_KEEPING |= {"long", "int", "float", "type", "type_as", "t", "transpose", "permute", "expand", "view_as", "pad"}
# What these give depends on no input's values, or is a place in a tensor and so in range by construction.
_FORGETTING = {"argmax", "argmin", "argsort", "topk", "sort", "nonzero", "argwhere", "multinomial"}
_FORGETTING |= {f"new_{fill}" for fill in ("zeros", "ones", "empty", "full")}
_FORGETTING |= {f"{fill}_like" for fill in ("zeros", "ones", "empty", "full", "rand", "randn")}


@dataclass(frozen=True)
class Trace:
    """`unchanged` says that the tensor holds all the values of its one source."""

    sources: frozenset[str] = frozenset()
    unchanged: bool = False


class IndexTracer:
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._known = WeakIdKeyDictionary({each: Trace(frozenset([name]), True) for name, each in inputs.items()})
        self._follows = bool(inputs)

    def of(self, tensor: Tensor) -> Trace:
        trace: Trace = self._known.get(tensor, Trace())
        return trace

    def note(self, operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if not self._follows or operation in _FORGETTING:
            return
        written = operation == "__setitem__" or (operation.endswith("_") and not operation.endswith("__"))
        results = list(_tensors(args[:1] if written else [result]))
        if not results:
            return
        parents = list(_tensors(args[:1] if operation in _KEEPING else [*args, *kwargs.values()]))
        sources = frozenset[str]().union(*(self.of(parent).sources for parent in parents))
        if not sources:
            return
        keeps = operation in _KEEPING or (operation == "__getitem__" and _shifts_at_most(args[0], args[1], result))
        trace = Trace(sources, keeps and self.of(parents[0]).unchanged)
        for tensor in results:
            self._known[tensor] = trace
            base = base_of_view(tensor) if written else None
            if base is not None:
                self._known[base] = Trace(sources | self.of(base).sources)


def _shifts_at_most(tensor: Tensor, index: Any, result: Tensor) -> bool:
    """A language model's loss drops one position of its labels. Any smaller part may be one feature among several."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is Ellipsis or isinstance(part, slice) for part in parts):
        return False
    width = tensor.shape[-1] if tensor.dim() else 1
    return result.numel() == tensor.numel() or (width > 8 and result.numel() * width == tensor.numel() * (width - 1))


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)

"""The last layer only on the tokens that the loss reads: a classifier's first, or those with a target.

After the last attention no token affects another. So the linear maps that follow it skip the other tokens, and
whatever lies between them, such as residuals and norms, runs on as it was.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Selection:
    """`places` count over `total` packed tokens. The others get `filler`, which as NaN shows whether any is used."""

    places: Tensor
    total: int
    filler: float


# A layer does not hand keywords to its linear maps. So attention leaves this for them, in its own thread.
_READ: ContextVar[Selection | None] = ContextVar("read", default=None)
_PICKED: ContextVar[Selection | None] = ContextVar("picked", default=None)


def install(layer: nn.Module) -> bool:
    """Whether the layer has what it takes. Nothing changes until `after_attention` is called."""
    maps = [module for module in layer.modules() if type(module) in (nn.Linear, Conv1D)]
    attention = [module for module in layer.modules() if hasattr(module, "is_causal")]
    if not (maps and attention):
        return False
    for linear in maps:
        linear.register_forward_pre_hook(_pick)
        linear.register_forward_hook(_spread)
    # Checkpointing runs a layer again without the layer's own hooks, but with those of its parts.
    for module in (layer, *attention):
        module.register_forward_pre_hook(_forget)
    layer.register_forward_hook(_forget)
    return True


def after_attention(read: Selection | None) -> None:
    _READ.set(read)


def _forget(*_: Any) -> None:
    _READ.set(None)


def _pick(linear: nn.Module, args: Any) -> Tensor | None:
    read = _READ.get()
    if read is None or len(args) != 1 or args[0].shape[:-1] != (1, read.total):
        _PICKED.set(None)
        return None
    _PICKED.set(read)
    picked: Tensor = args[0].index_select(1, read.places)
    return picked


def _spread(linear: nn.Module, args: Any, output: Tensor) -> Tensor | None:
    read = _PICKED.get()
    if read is None:
        return None
    return output.new_full((1, read.total, output.shape[2]), read.filler).index_copy_(1, read.places, output)

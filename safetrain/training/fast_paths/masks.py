"""Building transformers' attention masks from what the host knows about a batch.

Before it builds a mask, transformers asks the GPU whether the batch has any padding, and waits for the answer in every
forward pass. The collator knew it all along.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class BatchMasks:
    """The padding of one batch, and the masks that the model has built for it."""

    shape: tuple[int, ...]
    has_padding: bool
    _padding_only: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, host_inputs: Mapping[str, Tensor]) -> "BatchMasks":
        masks = [each for name, each in host_inputs.items() if name.endswith("attention_mask")]
        return cls(tuple(host_inputs["attention_mask"].shape), not all(each.all() for each in masks))

    def hides_only_padding(self, mask: Tensor | None) -> bool:
        """Whether a mask is known to hold no window, chunk or other pattern besides padding and causality."""
        return mask is not None and any(mask.data_ptr() == each.data_ptr() for each in self._padding_only)

    def build(self, sdpa_mask: Callable[..., Tensor | None], options: dict[str, Any]) -> Tensor | None:
        unpadded = options | {"attention_mask": None}
        # Of a mask in another shape, which the model has made itself, nothing is known.
        if not self.has_padding and options["attention_mask"].shape == self.shape:
            return sdpa_mask(**unpadded)
        mask = sdpa_mask(**options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        # transformers builds no mask where `is_causal` says everything.
        if mask is not None and sdpa_mask(**unpadded) is None:
            self._padding_only.append(mask)
        return mask

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)


# A model does not hand keywords to its mask functions. Each of DataParallel's threads has a value of its own.
_ACTIVE: ContextVar[BatchMasks | None] = ContextVar("masks", default=None)


def build(sdpa_mask: Callable[..., Tensor | None], *args: Any, **options: Any) -> Tensor | None:
    """Stands in for transformers' `sdpa_mask`."""
    masks = _ACTIVE.get()
    if masks is None or args or options.get("attention_mask") is None:
        return sdpa_mask(*args, **options)
    return masks.build(sdpa_mask, options)

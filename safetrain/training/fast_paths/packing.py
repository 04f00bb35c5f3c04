"""Padding-free batches. Between the first layer and the last, all rows are one sequence of their real tokens.

Embeddings, positions, masks and heads stay the model's own, on the padded batch, so no architecture needs to be known.
Attention is transformers' own too, run on groups of rows of like length with their part of the model's mask.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safetrain.data.rows import Ints
from safetrain.library_internals import attention_implementation
from safetrain.models.calling import bare
from safetrain.models.layers import stacks
from safetrain.tasks.core.batch import to_device
from safetrain.training.fast_paths import last_layer
from safetrain.training.fast_paths.masks import BatchMasks
from safetrain.training.fast_paths.shared_prefixes import DistinctTokens
from safetrain.training.plan import cheapest_cuts

# Models hand the keywords that they do not know down to each layer's attention. So the layout travels with each
# call, through checkpointing and DataParallel's threads too.
KEYWORD = "safetrain_packing"
# An attention call costs as much as this many pairs of tokens, for each token that a whole pass costs.
_PAIRS_A_TOKEN = 16


@dataclass(frozen=True)
class _Group:
    rows: slice
    width: int
    # Where its tokens stand once it is padded; None if its rows are equally long.
    places: Tensor | None


@dataclass(frozen=True)
class Packing:
    shape: tuple[int, int]
    places: Tensor
    groups: list[_Group]
    sizes: list[int]
    # Where each row starts, for the kernel that takes rows of any length at once.
    starts: Tensor | None
    # They tell which layers may use that kernel. With None, no layer does.
    masks: BatchMasks | None
    read: last_layer.Selection | None = None
    # With them, all but attention runs on these tokens alone.
    distinct: DistinctTokens | None = None

    @classmethod
    def of(
        cls, lengths: Ints, width: int, device: torch.device, call_cost: float, masks: BatchMasks | None
    ) -> "Packing":
        def places(own: Ints, width: int) -> Tensor:
            return to_device(np.flatnonzero(np.arange(width) < own[:, None]), device)

        edges = [0, *cheapest_cuts(lengths[:, None] ** 2, call_cost * _PAIRS_A_TOKEN), len(lengths)]
        parts = [(slice(start, end), lengths[start:end]) for start, end in pairwise(edges)]
        groups = [_Group(rows, int(own.max()), places(own, own.max()) if np.ptp(own) else None) for rows, own in parts]
        starts = to_device(np.array([0, *lengths.cumsum()], np.int32), device) if masks else None
        sizes = [int(own.sum()) for _, own in parts]
        return cls((len(lengths), width), places(lengths, width), groups, sizes, starts, masks)

    def packed(self, value: Any) -> Any:
        """Whatever has a value for each token: the hidden states, and positions in any form."""
        if type(value) is tuple:
            return tuple(map(self.packed, value))
        rows, width = self.shape
        if (
            not isinstance(value, Tensor)
            or value.dim() not in (2, 3)
            or value.shape[:2] not in ((rows, width), (1, width))
        ):
            return value
        places = self.distinct.places if self.distinct else self.places
        return value.expand(rows, *value.shape[1:]).flatten(0, 1).index_select(0, places)[None]

    def with_copies(self, tokens: Tensor) -> Tensor:
        if self.distinct is None:
            return tokens
        # The backward pass adds up a gradient from each copy, which half precision cannot do for hundreds.
        source = tokens.float() if tokens.requires_grad else tokens
        return source.index_select(0, self.distinct.copies).to(tokens.dtype)

    def without_copies(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.distinct.firsts) if self.distinct else tokens


def layers_to_pack(model: nn.Module) -> list[nn.Module]:
    """Empty where padding-free batches are not worth a try."""
    core = bare(model)
    config = core.config
    found = list(stacks(core))
    drops = any(value for key, value in config.to_dict().items() if key.endswith("layerdrop"))
    uses_sdpa = attention_implementation(config) == "sdpa"
    suits = core.is_backend_compatible() and uses_sdpa and not config.is_encoder_decoder
    return found[0] if suits and not drops and len(found) == 1 else []


def install(layers: list[nn.Module]) -> None:
    """Nothing changes for a call without the keyword."""
    for layer in layers:
        layer.register_forward_pre_hook(_pack, with_kwargs=True)
    layers[-1].register_forward_hook(_unpack, with_kwargs=True)


def _pack(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    packing = kwargs.get(KEYWORD)
    if packing is None:
        return None
    hidden = args[0] if args else kwargs.get("hidden_states")

    def packed(value: Any) -> Any:
        # Hidden states that are packed already may happen to be as long as the batch is wide.
        return value if value is hidden and isinstance(value, Tensor) and len(value) == 1 else packing.packed(value)

    return tuple(map(packed, args)), {name: packed(value) for name, value in kwargs.items()}


def _unpack(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    packing = kwargs.get(KEYWORD)
    if packing is None:
        return None
    tokens = packing.with_copies((output[0] if isinstance(output, tuple) else output)[0])
    hidden = _padded(tokens, packing.places, *packing.shape)
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def _padded(tokens: Tensor, places: Tensor | None, rows: int, width: int) -> Tensor:
    if places is not None:
        tokens = tokens.new_zeros(rows * width, *tokens.shape[1:]).index_copy_(0, places, tokens)
    return torch.unflatten(tokens, 0, (rows, width))


def attend(
    sdpa: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """Stands in for transformers' `sdpa` attention function."""
    packing = options.pop(KEYWORD, None)
    if packing is None:
        return sdpa(module, query, key, value, attention_mask, **options)
    last_layer.after_attention(packing.read)
    tokens = [packing.with_copies(each[0].transpose(0, 1)) for each in (query, key, value)]
    # The kernel takes no mask, and some models keep their window or their chunks nowhere else.
    if packing.masks and packing.masks.hides_only_padding(attention_mask) and not options.get("dropout"):
        return packing.without_copies(_varlen_attention(module, tokens, packing, options))[None], None
    outputs = []
    for group, *parts in zip(packing.groups, *(each.split(packing.sizes) for each in tokens), strict=True):
        count = group.rows.stop - group.rows.start
        padded = [_padded(part, group.places, count, group.width).transpose(1, 2) for part in parts]
        mask = None if attention_mask is None else attention_mask[group.rows, :, : group.width, : group.width]
        output = sdpa(module, *padded, mask, **options)[0].flatten(0, 1)
        outputs.append(output if group.places is None else output.index_select(0, group.places))
    return packing.without_copies(torch.cat(outputs))[None], None


def _varlen_attention(module: Any, tokens: list[Tensor], packing: Packing, options: dict[str, Any]) -> Tensor:
    """torch's flash attention for rows of any length. It needs a GPU and half precision, and has no dropout."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (each.to(tokens[2].dtype) for each in tokens)
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    starts = packing.starts
    longest = packing.shape[1]
    window = (-1, 0 if causal else -1)
    assert starts is not None
    output = varlen_attn(
        query, key, value, starts, starts, longest, longest, scale=options.get("scaling"), window_size=window
    )
    assert isinstance(output, Tensor)
    return output

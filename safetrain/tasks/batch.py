"""Rows padded into tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from safetrain.data.rows import Ints

IGNORED = -100

# One row's model inputs: arrays of ids, or one class id.
Encoded = dict[str, Ints]


@dataclass(frozen=True)
class Batch:
    """`weights` holds, for each loss term, how many things it sums over. `tokens` leaves padding out."""

    inputs: Mapping[str, Tensor]
    indices: Ints
    weights: Mapping[str, int]
    tokens: int

    def to(self, device: torch.device) -> "Batch":
        return replace(self, inputs={name: each.to(device, non_blocking=True) for name, each in self.inputs.items()})

    def split(self, most: int) -> list["Batch"]:
        """At most that many parts, none of them empty."""
        parts = np.array_split(np.arange(len(self.indices)), max(min(most, len(self.indices)), 1))
        if len(parts) == 1:
            return [self]
        return [
            _weighed({name: each[part] for name, each in self.inputs.items()}, self.indices[part]) for part in parts
        ]

    def as_filler(self) -> "Batch":
        """The same work at weight zero, for a rank that has no rows and must still enter the collectives."""
        return replace(self, indices=self.indices[:0], weights=dict.fromkeys(self.weights, 0), tokens=0)


def pad(rows: Sequence[Encoded], indices: Ints, pad_token_id: int) -> Batch:
    """Pad on the right, which leaves every row's positions as they are when it runs alone."""
    rows = [{"attention_mask": np.ones(len(row["input_ids"]), np.int64), **row} for row in rows]
    fills = {"input_ids": pad_token_id, "decoder_input_ids": pad_token_id, "labels": IGNORED}
    arrays = {name: _stack([row[name] for row in rows], fills.get(name, 0)) for name in rows[0]}
    return _weighed({name: torch.from_numpy(array) for name, array in arrays.items()}, indices)


def _weighed(inputs: Mapping[str, Tensor], indices: Ints) -> Batch:
    targets = int((inputs["labels"] != IGNORED).sum())
    return Batch(inputs, indices, {"labels": targets}, int(inputs["attention_mask"].sum()))


def _stack(cells: list[Ints], fill: int) -> Ints:
    if np.ndim(cells[0]) == 0:
        return np.array(cells, np.int64)
    stacked = np.full((len(cells), max(map(len, cells))), fill, np.int64)
    for line, cell in zip(stacked, cells, strict=True):
        line[: len(cell)] = cell
    return stacked

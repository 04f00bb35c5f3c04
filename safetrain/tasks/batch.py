"""Rows padded into tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safetrain.data.rows import Ints

IGNORED = -100

# One row's model inputs: arrays, or one class id.
Encoded = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Batch:
    """`row_weights` holds, for each loss term, what each row weighs in it. `row_tokens` leaves padding out."""

    inputs: Mapping[str, Tensor]
    indices: Ints
    row_weights: Mapping[str, NDArray[np.float64]]
    row_tokens: Ints
    # The inputs as they were on the CPU, so that nothing has to be read back from a GPU.
    kept: Mapping[str, Tensor] | None = None

    @property
    def host(self) -> Mapping[str, Tensor]:
        return self.kept or self.inputs

    @property
    def weights(self) -> dict[str, float]:
        return {name: float(each.sum()) for name, each in self.row_weights.items()}

    @property
    def tokens(self) -> int:
        return int(self.row_tokens.sum())

    def to(self, device: torch.device) -> "Batch":
        moved = {name: each.to(device, non_blocking=True) for name, each in self.inputs.items()}
        return replace(self, inputs=moved, kept=self.host)

    def pinned(self) -> "Batch":
        return replace(self, inputs={name: each.pin_memory() for name, each in self.inputs.items()})

    def part(self, rows: Ints) -> "Batch":
        inputs = {name: each[rows] for name, each in self.inputs.items()}
        weights = {name: each[rows] for name, each in self.row_weights.items()}
        return Batch(inputs, self.indices[rows], weights, self.row_tokens[rows])

    def split(self, most: int) -> list["Batch"]:
        """At most that many parts, none of them empty."""
        parts = np.array_split(np.arange(len(self.indices)), max(min(most, len(self.indices)), 1))
        return [self] if len(parts) == 1 else [self.part(rows) for rows in parts]

    def as_filler(self) -> "Batch":
        """The same work at weight zero, for a rank that has no rows and must still enter the collectives."""
        weights = {name: each * 0 for name, each in self.row_weights.items()}
        return Batch(self.inputs, self.indices[:0], weights, self.row_tokens * 0)


def pad(rows: Sequence[Encoded], pad_token_id: int, on_left: bool = False) -> dict[str, NDArray[Any]]:
    """Padding on the right leaves every row's positions as they are when it runs alone."""
    rows = [{"attention_mask": np.ones(len(row["input_ids"]), np.int64), **row} for row in rows]
    fills = {"input_ids": pad_token_id, "decoder_input_ids": pad_token_id, "labels": IGNORED}
    return {name: stack([row[name] for row in rows], fills.get(name, 0), on_left) for name in rows[0]}


def stack(cells: list[NDArray[Any]], fill: int = 0, on_left: bool = False) -> NDArray[Any]:
    dtype = np.float32 if np.asarray(cells[0]).dtype.kind == "f" else np.int64
    if np.ndim(cells[0]) == 0:
        return np.array(cells, dtype)
    stacked = np.full((len(cells), max(map(len, cells)), *cells[0].shape[1:]), fill, dtype)
    for line, cell in zip(stacked, cells, strict=True):
        (line[len(line) - len(cell) :] if on_left else line[: len(cell)])[:] = cell
    return stacked

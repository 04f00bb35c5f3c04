"""A column of lists of numbers, from Arrow or from a tensor, so that a rule is written once for both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from torch import Tensor

from safetrain.data.rows import Ints, Mask


@dataclass(frozen=True)
class Ragged:
    """Row i is values[offsets[i]:offsets[i + 1]]."""

    values: NDArray[Any]
    offsets: Ints

    @classmethod
    def of_arrow(cls, array: pa.Array) -> "Ragged":
        if not pa.types.is_nested(array.type):
            return cls(array.to_numpy(zero_copy_only=False), np.arange(len(array) + 1))
        offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(array).to_numpy())])
        return cls(array.flatten().to_numpy(), offsets)

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> "Ragged":
        tensor = tensor.detach().cpu()
        values = tensor.float() if tensor.is_floating_point() else tensor.long()
        rows = len(tensor) if tensor.dim() else 1
        return cls(values.numpy().reshape(-1), np.arange(rows + 1) * (tensor.numel() // max(rows, 1)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def row(self, index: int) -> NDArray[Any]:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def lines_up_with(self, other: "Ragged | None") -> bool:
        return other is not None and np.array_equal(self.offsets, other.offsets)

    def first_in_each_row(self, wrong: Mask) -> tuple[Ints, Ints]:
        """The rows that hold a wrong value, and where in `values` each one's first is."""
        places = np.flatnonzero(wrong)
        rows, first = np.unique(np.searchsorted(self.offsets, places, side="right") - 1, return_index=True)
        return rows, places[first]

    def count_in_each_row(self, marked: Mask) -> Ints:
        if marked.all():
            return self.lengths
        return np.diff(np.searchsorted(np.flatnonzero(marked), self.offsets))

    def runs(self, marked: Mask) -> tuple[Ints, Ints]:
        """How many marked values each row begins with, and how many it ends with."""
        if not marked.any():
            return np.zeros(len(self), np.int64), np.zeros(len(self), np.int64)
        others = np.concatenate([[-1], np.flatnonzero(~marked), [len(marked)]])
        starts = self.offsets[:-1]
        ends = self.offsets[1:]
        first = others[np.searchsorted(others, starts)]
        last = others[np.searchsorted(others, ends) - 1]
        return np.minimum(first - starts, self.lengths), np.minimum(ends - 1 - last, self.lengths)


Columns = Mapping[str, Ragged]

"""A prompt that sequences share, computed once. In a causal model without dropout its states are equal in all."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from safetrain.data.rows import Ints
from safetrain.tasks.core.batch import to_device


@dataclass(frozen=True)
class DistinctTokens:
    """The tokens of a batch, less those with which a sequence repeats the beginning of the one before it.

    `places` count over the padded batch, and `firsts` over its real tokens. For each real token, `copies` says which
    distinct one it is.
    """

    places: Tensor
    firsts: Tensor
    copies: Tensor

    @classmethod
    def of(cls, ids: Ints, lengths: Ints) -> "DistinctTokens":
        is_real = np.arange(ids.shape[1]) < lengths[:, None]
        repeats = np.logical_and.accumulate((ids[1:] == ids[:-1]) & is_real[1:] & is_real[:-1], axis=1)
        origins = np.arange(ids.size).reshape(ids.shape)
        for row, is_repeated in enumerate(repeats):
            origins[row + 1, is_repeated] = origins[row, is_repeated]
        return cls(*map(torch.from_numpy, np.unique(origins[is_real], return_index=True, return_inverse=True)))

    def to(self, device: torch.device) -> "DistinctTokens":
        return DistinctTokens(*(to_device(each, device) for each in (self.places, self.firsts, self.copies)))

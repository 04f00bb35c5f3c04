"""Which rows form each step, and who runs them. Both are pure functions, and the first knows nothing of ranks."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from safetrain.config.schema import TrainConfig
from safetrain.data.rows import Ints

# Later epochs hold the same rows, so their largest step is much the same.
_EPOCHS_TO_SEARCH = 8


@dataclass(frozen=True)
class Plan:
    """Steps count from 1. Each row is used once an epoch, so an epoch's last step may be short."""

    row_count: int
    batch_size: int
    seed: int
    steps: int

    @classmethod
    def of(cls, row_count: int, train: TrainConfig) -> "Plan":
        steps = train.max_steps or math.ceil(round(train.epochs * math.ceil(row_count / train.batch_size), 6))
        return cls(row_count, train.batch_size, train.seed, max(steps, 1))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.row_count / self.batch_size)

    def rows(self, step: int) -> Ints:
        epoch, nth = divmod(step - 1, self.steps_per_epoch)
        return _order(self.row_count, self.seed, epoch)[nth * self.batch_size : (nth + 1) * self.batch_size]

    def largest_step(self, lengths: Ints) -> int:
        """The step that needs the most memory."""
        starts, sizes = np.arange(0, self.row_count, self.batch_size), lengths.sum(axis=1)
        epochs = range(min(math.ceil(self.steps / self.steps_per_epoch), _EPOCHS_TO_SEARCH))
        shuffled = [sizes[_order(self.row_count, self.seed, epoch)] for epoch in epochs]
        longest = np.concatenate([np.maximum.reduceat(each, starts) for each in shuffled])[: self.steps]
        counts = np.tile(np.diff([*starts, self.row_count]), len(epochs))[: self.steps]
        # Padded tokens, with the longest row counted again for attention's square.
        return int(np.argmax(longest * (counts + longest / longest.max() * self.batch_size))) + 1


@lru_cache(maxsize=1)
def _order(row_count: int, seed: int, epoch: int) -> Ints:
    return np.random.default_rng([seed, epoch]).permutation(row_count)


def deal(
    indices: Ints, lengths: Ints, ranks: int, token_budget: int, in_lockstep: bool, shapes: Ints | None = None
) -> list[list[Ints]]:
    """Each rank's micro-batches: at least one, and in lockstep equally many. Empty ones are run as fillers.

    Rows with different `shapes` never share one.
    """
    kinds = np.zeros(len(indices), np.int64) if shapes is None else shapes[indices]
    order = np.lexsort((-lengths[indices].sum(axis=1), -kinds))
    dealt = []
    for own in (order[rank::ranks] for rank in range(ranks)):
        alike = np.split(indices[own], np.flatnonzero(np.diff(kinds[own])) + 1)
        dealt.append([part for rows in alike for part in _cut(rows, lengths, token_budget)])
    count = max(map(len, dealt)) if in_lockstep else 1
    return [own + [indices[:0]] * (count - len(own)) for own in dealt]


def _cut(indices: Ints, lengths: Ints, token_budget: int) -> list[Ints]:
    """A row that is over the budget by itself runs alone."""
    parts, start = [], 0
    while start < len(indices):
        window = indices[start : start + token_budget]
        padded = np.maximum.accumulate(lengths[window]).sum(axis=1) * np.arange(1, len(window) + 1)
        count = max(int(np.searchsorted(padded, token_budget, side="right")), 1)
        parts.append(window[:count])
        start += count
    return parts

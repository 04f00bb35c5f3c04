"""Everything that a step or an evaluation needs besides the engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safetrain.checks.collator import Collator
from safetrain.checks.own_collator import OwnCollator
from safetrain.config.schema import Config
from safetrain.data.rows import Ints, Rows
from safetrain.ranks.group import Group
from safetrain.tasks.base import Task
from safetrain.tasks.batch import Batch
from safetrain.training.plan import Plan, deal


@dataclass(frozen=True)
class Job:
    config: Config
    task: Task
    splits: Mapping[str, Rows]
    collate: Collator | OwnCollator
    group: Group
    token_budget: int
    in_lockstep: bool

    @cached_property
    def plan(self) -> Plan:
        return Plan.of(len(self.splits["train"]), self.config.train)

    @cached_property
    def lengths(self) -> dict[str, Ints]:
        return {split: self.task.lengths(rows) for split, rows in self.splits.items()}

    @cached_property
    def _shapes(self) -> dict[str, Ints]:
        return {split: self.task.shapes(rows) for split, rows in self.splits.items()}

    @cached_property
    def largest_step(self) -> int:
        return self.plan.largest_step(self.lengths["train"])

    @property
    def largest_micro_batch(self) -> int:
        """The padded tokens of the largest step's largest forward pass."""
        lengths, dealt = self.lengths["train"], self.deal("train", self.plan.rows(self.largest_step))
        return max(len(part) * int(lengths[part].max(axis=0).sum()) for own in dealt for part in own if len(part))

    def deal(self, split: str, indices: Ints) -> list[list[Ints]]:
        ranks, shapes = self.group.world.size, self._shapes[split]
        return deal(indices, self.lengths[split], ranks, self.token_budget, self.in_lockstep, shapes)

    def own_batches(self, split: str, indices: Ints, seed: Sequence[int]) -> Iterator[Batch]:
        """This rank's micro-batches of the given rows: at least one."""
        world, rows, lengths = self.group.world, self.splits[split], self.lengths[split]
        for part in self.deal(split, indices)[world.rank]:
            if len(part):
                yield self.collate(rows, part, seed)
            else:
                shortest = indices[np.argmin(lengths[indices].sum(axis=1), keepdims=True)]
                yield self.collate(rows, shortest, seed).as_filler()

    def step_batches(self, step: int) -> list[Batch]:
        indices, seed = self.plan.rows(step), (self.config.train.seed, step)
        if not isinstance(self.collate, OwnCollator):
            return list(self.own_batches("train", indices, seed))
        whole, places = (
            self.collate(self.splits["train"], indices, seed),
            {index: at for at, index in enumerate(indices)},
        )
        parts = [
            np.array([places[index] for index in part]) for part in self.deal("train", indices)[self.group.world.rank]
        ]
        return [whole.part(part) if len(part) else whole.part(np.array([0])).as_filler() for part in parts]

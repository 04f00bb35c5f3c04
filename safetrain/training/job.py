"""Everything that a step or an evaluation needs besides the strategy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from safetrain.checks.collator import Collator
from safetrain.checks.custom_collator import CustomCollator
from safetrain.config.schema import Config
from safetrain.data.rows import Ints, Rows
from safetrain.distributed.group import Group
from safetrain.findings import Finding
from safetrain.tasks.core.base import BaseTask
from safetrain.tasks.core.batch import Batch
from safetrain.training.fast_paths.paths import FastPaths
from safetrain.training.plan import Costs, Plan, assign_micro_batches

_ROWS_AT_ONCE = 1 << 18


@dataclass
class Job:
    """The task, its rows and their batches.

    `token_budget` and `fast` change only where all ranks agree. `tell` passes a finding on to the user.
    """

    config: Config
    task: BaseTask
    splits: Mapping[str, Rows]
    collate: Collator | CustomCollator
    group: Group
    token_budget: int
    in_lockstep: bool
    call_cost: float
    tell: Callable[[list[Finding]], None]
    # For each split and each of its sources: the task that has encoded it, and the user's rows.
    records: Mapping[str, Sequence[tuple[BaseTask, Rows]]]
    fast: FastPaths = field(default_factory=FastPaths)
    # The steps whose update was not finite and was left out.
    skipped: list[int] = field(default_factory=list)
    # The messages about functions of `eval.metrics` that have been told.
    failed_metrics: set[str] = field(default_factory=set)

    @cached_property
    def plan(self) -> Plan:
        return Plan.for_rows(self.splits["train"], self.config)

    @cached_property
    def lengths(self) -> dict[str, Ints]:
        return {split: self.task.lengths(rows) for split, rows in self.splits.items()}

    @cached_property
    def _scored_widths(self) -> dict[str, Ints]:
        """A user's collator may make rows longer, or pad them all to one length."""
        if not isinstance(self.collate, CustomCollator):
            return self.lengths
        return {split: self.collate.widths(rows) for split, rows in self.splits.items() if split != "train"}

    @cached_property
    def shapes(self) -> dict[str, Ints]:
        return {split: self._shapes(rows) for split, rows in self.splits.items()}

    def _shapes(self, rows: Rows) -> Ints:
        """Scored rows of two sources never share a batch, so that each source has a loss of its own."""
        shapes = self.task.shapes(rows)
        sources = len(rows.members)
        if rows.split == "train" or sources < 2:
            return shapes
        return shapes * sources + np.repeat(np.arange(sources), np.diff(rows.member_starts))

    @cached_property
    def shortest_row(self) -> Ints:
        """The index of the shortest training row, in an array."""
        return self._of_lengths("train", "shortest", lambda: self.lengths["train"].sum(axis=1).argmin(keepdims=True))

    def rows_of_each_length(self, split: str) -> Ints:
        """Returns one row of each length among those that may share a batch with the shortest, shortest first.

        If all are equally long it returns two of them.
        """

        def find() -> Ints:
            sizes = self.lengths[split].sum(axis=1)
            is_alike = self.shapes[split] == self.shapes[split][sizes.argmin()]
            firsts: dict[int, int] = {}
            for start in range(0, len(sizes), _ROWS_AT_ONCE):
                alike = start + np.flatnonzero(is_alike[start : start + _ROWS_AT_ONCE])
                lengths, places = np.unique(sizes[alike], return_index=True)
                firsts = dict(zip(lengths.tolist(), alike[places].tolist(), strict=True)) | firsts
            return (
                np.array([firsts[each] for each in sorted(firsts)]) if len(firsts) > 1 else np.flatnonzero(is_alike)[:2]
            )

        return self._of_lengths(split, "each length", find)

    def _of_lengths(self, split: str, what: object, compute: Callable[[], Ints]) -> Ints:
        """For what follows from a split's lengths and shapes. Those of media also follow from settings."""
        if not self.task.head.reads_text or not self.task.labelled:
            return compute()
        return np.array(self.splits[split].remembered((what, self.task.name, split), compute))

    @cached_property
    def largest_step(self) -> int:
        plan = self.plan
        return int(self._of_lengths("train", plan, lambda: np.array([plan.largest_step(self.lengths["train"])]))[0])

    @property
    def training_tokens(self) -> int:
        """Of the whole run, without padding. For a part of an epoch it goes by the mean length of the rows."""
        rows = self.splits["train"]
        parts = np.split(self.lengths["train"], rows.member_starts[1:-1])
        means = [part.sum() / len(part) for part in parts]
        shares = self.config.data.weights or [len(part) for part in parts]
        return int(np.rint(self.plan.slots(self.plan.steps) * np.average(means, weights=shares)))

    @property
    def largest_micro_batch(self) -> int:
        """The tokens of the largest step's largest forward pass."""
        indices = self.plan.rows(self.largest_step)
        lengths = self.lengths["train"]
        if isinstance(self.collate, CustomCollator):
            whole = self.collate(self.splits["train"], indices, (self.config.train.seed, self.largest_step))
            lengths = self.collate.widths_in(whole, self.splits["train"])
            dealt = self._assign_collated(whole, self.costs("train"))
        else:
            dealt = self.assign_micro_batches("train", indices)
        return max(self.costs("train").tokens(lengths[part]) for own in dealt for part in own)

    def costs(self, split: str) -> Costs:
        """Scored rows are sorted by length over the whole split, which leaves next to no padding."""
        length_sorted = self.fast.length_sorted if self.task.purpose == "train" else self.config.train.fast_paths
        return Costs(
            self.token_budget,
            self.call_cost if length_sorted else math.inf,
            self.fast.padding_free and split == "train",
        )

    def assign_micro_batches(self, split: str, indices: Ints, costs: Costs | None = None) -> list[list[Ints]]:
        ranks = self.group.world.size
        costs = costs or self.costs(split)
        lengths = self._scored_widths.get(split, self.lengths[split])
        return assign_micro_batches(indices, lengths, ranks, costs, self.in_lockstep, self.shapes[split])

    def _assign_collated(self, whole: Batch, costs: Costs) -> list[list[Ints]]:
        """Deals the rows of a batch that a user's collator has made, by their positions in it."""
        assert isinstance(self.collate, CustomCollator)
        widths = self.collate.widths_in(whole, self.splits["train"])
        positions = np.arange(len(widths))
        shapes = self.shapes["train"][whole.indices]
        costs = replace(costs, padding_free=False)
        return assign_micro_batches(positions, widths, self.group.world.size, costs, self.in_lockstep, shapes)

    def own_batches(
        self, split: str, indices: Ints, seed: Sequence[int], costs: Costs | None = None
    ) -> Iterator[Batch]:
        """This rank's micro-batches of the given rows: at least one."""
        world = self.group.world
        rows = self.splits[split]
        lengths = self.lengths[split]
        for part in self.assign_micro_batches(split, indices, costs)[world.rank]:
            if len(part):
                yield self.collate(rows, part, seed)
            else:
                shortest = indices[np.argmin(lengths[indices].sum(axis=1), keepdims=True)]
                yield self.collate(rows, shortest, seed).as_filler()

    def step_batches(self, step: int, costs: Costs | None = None) -> list[Batch]:
        indices = self.plan.rows(step)
        seed = (self.config.train.seed, step)
        if not isinstance(self.collate, CustomCollator):
            return list(self.own_batches("train", indices, seed, costs))
        whole = self.collate(self.splits["train"], indices, seed)
        parts = self._assign_collated(whole, costs or self.costs("train"))[self.group.world.rank]
        return [whole.part(part) if len(part) else whole.part(np.array([0])).as_filler() for part in parts]

"""A user's own collator in the place of the task's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from safetrain.checks.collator import findings_in_batch
from safetrain.checks.probing.batch_checker import BatchChecker
from safetrain.checks.probing.checked_model import CheckedModel
from safetrain.checks.sources.collated import collate_and_check
from safetrain.checks.sources.collated_scan import CollatedScan
from safetrain.data.rows import Ints, Rows
from safetrain.findings import Finding, SafetrainError, refusal
from safetrain.models.randomness import random_state_kept, seed_everything
from safetrain.tasks.core.base import BaseTask
from safetrain.tasks.core.batch import Batch

# The scan of the encoded rows has looked for these already.
_FOUND_IN_THE_ROWS = ("split-leak", "suspicious-labels", "tokenizer-larger-than-model")


class CustomCollator:
    """It gets all the rows of a step at once, under the step's seed, so the layout does not change what it makes."""

    def __init__(
        self, collate: Callable[[list[Any]], Any], task: BaseTask, model: nn.Module, allow: Collection[str]
    ) -> None:
        self._allow = allow
        self._collate = collate
        self._task = task
        self._checker = BatchChecker(CheckedModel(model, tokenizer=task.spec.tokenizer))

    def scan(self, splits: Mapping[str, Rows], batch_size: int) -> list[Finding]:
        """Checks the batches of every split, and then lets go of the model."""
        scan = CollatedScan(self._checker)
        with random_state_kept():
            seed_everything(0)
            for split, rows in splits.items():
                starts = range(0, len(rows), batch_size)
                groups = (self._examples(rows, np.arange(at, min(at + batch_size, len(rows))), ()) for at in starts)
                scan.read(split, groups, self._collate)
            found = scan.findings()
        self._checker.checked.model = None
        self._checker.checked.forget_weights()
        return [
            _located(each, splits) for each in found if each.severity == "error" or each.code not in _FOUND_IN_THE_ROWS
        ]

    def __call__(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        with random_state_kept(gpus=False):
            seed_everything(*seed, int(indices[0]))
            examples = self._examples(rows, indices, seed)
            collated, batch, violations = collate_and_check(self._checker, examples, self._collate)
        errors = [each for each in violations if each.cause.severity == "error" and each.cause.code not in self._allow]
        if errors:
            raise SafetrainError.of(*findings_in_batch(errors, rows, indices))
        assert batch is not None
        if "input_ids" in batch.tensors and len(batch.tensors["input_ids"]) == 1 < len(indices):
            message = f"the collator joins {len(indices):,} rows into one sequence"
            why = "a step is dealt to ranks by row, and joined rows may attend to each other"
            fix = "remove the collator: safetrain leaves padding out by itself"
            raise refusal("task-mismatch", message, fix, why)
        if (
            not isinstance(collated, Mapping)
            or not all(isinstance(collated[name], Tensor) and batch.has_rows(name) for name in collated)
            or ("labels" not in collated and self._task.labelled)
        ):
            fix = "return a dict of tensors, labels among them, each with a first dimension of the number of rows"
            raise refusal("task-mismatch", "the collator's batch cannot be dealt to ranks by row", fix)
        arrays = {name: collated[name].numpy() for name in collated}
        return self._task.batch_of(arrays, self._task.lengths(rows)[indices, 0], rows, indices)

    def widths(self, rows: Rows) -> Ints:
        """Returns how many tokens each row takes once it is collated, padding included, as `BaseTask.lengths` does."""
        with random_state_kept(gpus=False):
            seed_everything(0)  # Every rank must deal the rows alike.
            singles = (self._collate(self._examples(rows, np.array([at]), ())) for at in range(len(rows)))
            return self._at_least(rows, np.arange(len(rows)), np.array([self._widths(each) for each in singles]))

    def widths_in(self, batch: Batch, rows: Rows) -> Ints:
        """Likewise for the rows of a batch, which keep its width however they are dealt."""
        return self._at_least(rows, batch.indices, np.array([self._widths(batch.inputs)]))

    def _widths(self, collated: Mapping[str, Tensor]) -> list[int]:
        sides = ("input_ids", "labels")[: 1 + self._task.has_decoder_labels]
        return [collated[name].shape[1:].numel() if name in collated else 0 for name in sides]

    def _at_least(self, rows: Rows, indices: Ints, widths: Ints) -> Ints:
        lengths = self._task.lengths(rows)[indices]
        return np.asarray(np.maximum(lengths, widths[:, : lengths.shape[1]]))

    def _examples(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> list[dict[str, Any]]:
        examples = [self._task.example(rows, int(index), seed) for index in indices]
        lists = [{name: np.asarray(cell).tolist() for name, cell in example.items()} for example in examples]
        wants_mask = "attention_mask" in self._task.input_names
        return [
            {"attention_mask": [1] * len(row["input_ids"]), **row} if wants_mask and "input_ids" in row else row
            for row in lists
        ]


def _located(finding: Finding, splits: Mapping[str, Rows]) -> Finding:
    examples = [
        splits[each.split].example(each.row, each.column, each.value, each.detail)
        if each.split and each.row is not None
        else each
        for each in finding.examples
    ]
    return replace(finding, examples=tuple(examples))

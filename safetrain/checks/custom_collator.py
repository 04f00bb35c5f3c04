"""A user's own collator in the place of the task's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from safetrain.checks.behaviour.batch_checker import BatchChecker
from safetrain.checks.behaviour.checked_model import CheckedModel
from safetrain.checks.behaviour.failures import Tally
from safetrain.checks.survey import Survey, examine
from safetrain.checks.verdict import row_findings
from safetrain.data.rows import Ints, Rows
from safetrain.findings import Finding, SafetrainError, refusal
from safetrain.models.randomness import random_state_kept, seed_everything
from safetrain.tasks.core.base import Task
from safetrain.tasks.core.batch import Batch


class CustomCollator:
    """It gets all the rows of a step at once, under the step's seed, so the layout does not change what it makes."""

    def __init__(self, collate: Callable[[list[Any]], Any], task: Task, model: nn.Module) -> None:
        self._collate, self._task = collate, task
        self._checker = BatchChecker(CheckedModel(model, tokenizer=task.spec.tokenizer))

    def survey(self, splits: Mapping[str, Rows], batch_size: int) -> list[Finding]:
        """Afterwards the model is let go of."""
        survey, checked = Survey(self._checker), self._checker.checked
        with random_state_kept():
            seed_everything(0)
            for split, rows in splits.items():
                starts = range(0, len(rows), batch_size)
                groups = (self._examples(rows, np.arange(at, min(at + batch_size, len(rows))), ()) for at in starts)
                survey.take(split, groups, self._collate)
            found = row_findings(checked, survey.tally) + survey.findings()
        checked.model = None
        checked.forget_weights()
        # The rows themselves have been looked at for these already.
        return [_located(each, splits) for each in found if each.code not in ("split-leak", "suspicious-labels")]

    def __call__(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        with random_state_kept(gpus=False):
            seed_everything(*seed, int(indices[0]))
            batch, sheet, slips = examine(self._checker, self._examples(rows, indices, seed), self._collate)
        tally, allowed = Tally(), self._task.config.checks.allow
        for slip in slips:
            if slip.cause.severity == "error" and slip.cause.code not in allowed:
                tally.add(slip, rows.split, int(indices[slip.place]))
        if found := row_findings(self._checker.checked, tally):
            raise SafetrainError.of(*(_located(each, {rows.split: rows}) for each in found))
        assert sheet is not None
        if (
            not isinstance(batch, Mapping)
            or not all(isinstance(batch[name], Tensor) and sheet.has_rows(name) for name in batch)
            or ("labels" not in batch and self._task.labelled)
        ):
            fix = "return a dict of tensors, labels among them, each with a first dimension of the number of rows"
            raise refusal("task-mismatch", "the collator's batch cannot be dealt to ranks by row", fix)
        return self._task.batch_of(
            {name: batch[name].numpy() for name in batch}, self._task.lengths(rows)[indices, 0], rows, indices
        )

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

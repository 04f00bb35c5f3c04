"""The scan's range rules once more, on each batch as the model will get it, while it is still on the CPU."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from safetrain.checks.bad_rows import findings_of
from safetrain.checks.rules.ragged import Ragged
from safetrain.checks.rules.ranges import Rule, rules_for
from safetrain.checks.sources.encoded import locate_in
from safetrain.data.rows import Ints, Rows
from safetrain.data.violations import Violation
from safetrain.findings import Finding, SafetrainError
from safetrain.models.limits import Limits
from safetrain.tasks.core.base import BaseTask
from safetrain.tasks.core.batch import Batch


class Collator:
    """Padding and masking put in ids that the scan never saw, and one bad id would end the CUDA context."""

    def __init__(self, task: BaseTask, limits: Limits) -> None:
        self._task = task
        self._limits = limits
        self._rules: dict[tuple[str, ...], list[Rule]] = {}

    def for_task(self, task: BaseTask) -> "Collator":
        return Collator(task, self._limits)

    def __call__(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        task = self._task
        batch = task.collate(rows, indices, seed)
        integers = {name: each for name, each in batch.inputs.items() if not each.is_floating_point()}
        names = tuple(integers)
        if names not in self._rules:
            lists = [name for name in names if integers[name].dim() > 1]
            self._rules[names] = rules_for(names, task.per_token(lists), self._limits, task.has_decoder_labels)
        columns = {name: Ragged.of_tensor(each) for name, each in integers.items()}
        violations = list(filter(None, (rule.apply(columns) for rule in self._rules[names])))
        if violations:
            found = findings_in_batch(violations, rows, batch.sequence_indices)
            raise SafetrainError.of(*(replace(each, message=f"once batched, {each.message}") for each in found))
        return batch


def findings_in_batch(violations: list[Violation], rows: Rows, indices: Ints) -> list[Finding]:
    """Words the violations of a batch that was made of those `indices` of `rows`."""
    return findings_of(
        [each.located(rows.split, indices[each.indices], partial(locate_in, rows)) for each in violations]
    )

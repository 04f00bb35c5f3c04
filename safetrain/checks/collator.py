"""The scan's rules once more, on each batch as the model will get it, while it is still on the CPU."""

from collections.abc import Sequence

from safetrain.checks.rules.ragged import Ragged
from safetrain.checks.rules.ranges import Rule, rules_for
from safetrain.checks.scan import example_of
from safetrain.data.rows import Ints, Rows
from safetrain.findings import Finding, SafetrainError
from safetrain.findings.finding import MAX_EXAMPLES
from safetrain.models.limits import Limits
from safetrain.tasks.core.base import Task
from safetrain.tasks.core.batch import Batch


class Collator:
    """Padding and masking put in ids that the scan never saw, and one bad id would end the CUDA context."""

    def __init__(self, task: Task, limits: Limits) -> None:
        self._task, self._limits = task, limits
        self._rules: dict[tuple[str, ...], list[Rule]] = {}

    def __call__(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        task = self._task
        batch = task.collate(rows, indices, seed)
        names = tuple(batch.inputs)
        if names not in self._rules:
            lists = [name for name in names if batch.inputs[name].dim() > 1]
            self._rules[names] = rules_for(names, task.per_token(lists), self._limits, task.has_targets)
        columns = {name: Ragged.of_tensor(each) for name, each in batch.inputs.items() if not each.is_floating_point()}
        findings = []
        for rule in self._rules[names]:
            if breach := rule.apply(columns):
                cause, shown = rule.cause(), enumerate(breach.rows[:MAX_EXAMPLES])
                examples = tuple(example_of(rows, int(indices[row]), rule, breach, nth) for nth, row in shown)
                message, count = f"once batched, {cause.headline(len(breach.rows))}", len(breach.rows)
                findings.append(Finding(cause.code, "error", message, cause.advice, cause.why, count, (), examples))
        if findings:
            raise SafetrainError.of(*findings)
        return batch

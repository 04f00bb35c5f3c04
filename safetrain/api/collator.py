"""`ValidatedCollator`."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import cloudpickle
from torch import nn
from torch.utils.data import get_worker_info

from safetrain.api.checking import settled, waivers_of
from safetrain.checks.behaviour.batch_checker import BatchChecker
from safetrain.checks.behaviour.checked_model import CheckedModel
from safetrain.checks.behaviour.failures import CANNOT_RUN, Slip, Tally
from safetrain.checks.survey import Collate, examine
from safetrain.checks.verdict import row_findings
from safetrain.findings import Report, SafetrainError
from safetrain.findings.text import render, shorten
from safetrain.models.calling import Forward, call_with_accepted


class ValidatedCollator:
    """Gives the same batches as `collator`, or raises SafetrainError with the row and the cause.

    It holds a weightless copy of the model, and pickles without the model itself.
    """

    def __init__(
        self, collator: Collate, model: nn.Module, forward: Forward | None = None, allow: Iterable[str] = ()
    ) -> None:
        self.collator, self._waivers = collator, waivers_of(allow)
        self._checker = BatchChecker(
            CheckedModel(model, forward or call_with_accepted, getattr(collator, "tokenizer", None))
        )
        self._said: set[str] = set()

    def __call__(self, rows: Any) -> Any:
        rows = list(rows)
        batch, sheet, slips = examine(self._checker, rows, self.collator)
        checked = self._checker.checked
        if slips and checked.is_outdated and checked.model is not None:
            self._checker = BatchChecker(CheckedModel(checked.model, checked.forward, checked.tokenizer))
            slips = slips if sheet is None else self._checker.inspect(self._checker.checked.sheet(batch, len(rows)))
        if slips:
            self._judge(slips, rows)
        checked.forget_weights()
        return batch if sheet is not None else self.collator(rows)

    def _judge(self, slips: list[Slip], rows: list[Any]) -> None:
        tally = Tally()
        for slip in slips:
            tally.add(*self._locate(slip, rows[slip.place]))
        findings = row_findings(self._checker.checked, tally)
        # The loop may call the model in a way that was not given here. If not, it will meet the error itself.
        findings = [replace(each, severity="warning") if each.code == CANNOT_RUN else each for each in findings]
        report = settled(Report(findings), self._waivers)
        if not report.ok:
            error = SafetrainError(report)
            raise error.for_another_process() if get_worker_info() else error
        for finding in report.findings:
            if finding.severity == "warning" and finding.code not in self._said:
                self._said.add(finding.code)
                warnings.warn(render(finding), stacklevel=3)

    def _locate(self, slip: Slip, row: Any) -> tuple[Slip, str, int]:
        """A collator is not told where its rows come from, so the row itself is shown."""
        detail = f"{slip.example.detail}; the row is {shorten(' '.join(repr(row).split()), 120)}"
        return replace(slip, example=replace(slip.example, detail=detail)), "batch", slip.place

    def __getattr__(self, name: str) -> Any:
        """Trainers look at a collator's tokenizer."""
        if name.startswith("_") or name == "collator":
            raise AttributeError(name)
        return getattr(self.collator, name)

    def __getstate__(self) -> bytes:
        # The standard pickle cannot take lambdas, a notebook's classes, or the hooks that transformers adds.
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

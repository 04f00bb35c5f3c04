"""Stopping a Trainer before an update that is not finite."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from safetrain.checks.sources.collated_scan import CollatedScan
from safetrain.findings import Example, Finding, Report, SafetrainError
from safetrain.findings.finding import MAX_EXAMPLES

# The loss scale starts at 2 ** 16 and halves with each skipped step, so by now it is far below 1.
_MOST_SKIPS = 20


class UpdateGuard(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.scan: CollatedScan | None = None
        self._batches: list[tuple[Any, Tensor]] = []
        self._skips = 0
        plain = trainer.training_step

        def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(inputs) if hasattr(inputs, "keys") else inputs
            loss = plain(model, inputs, *args, **kwargs)
            self._batches.append((given, loss))
            return loss

        trainer.training_step = training_step

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Gradients have been exchanged, so every rank sees the same."""
        batches = self._batches
        self._batches = []
        step = state.global_step + 1
        if self._trainer.is_deepspeed_enabled:  # It has stepped already, and skips what is not finite by itself.
            return
        if self._is_finite():
            self._skips = 0
        elif self._trainer.accelerator.scaler is None:
            message = f"the gradient of step {step} is not finite"
            self._stop(
                Finding(
                    "non-finite-step",
                    "error",
                    message,
                    "lower the learning rate, or look at the rows",
                    "the update was not applied",
                ),
                batches,
            )
        elif (skips := self._skips + 1) < _MOST_SKIPS:
            self._skips = skips
        else:
            message = f"{skips} updates in a row have overflowed fp16 and been skipped, up to step {step}"
            self._stop(Finding("fp16-overflow", "error", message, "use bf16=True or fp32"), batches)

    def _is_finite(self) -> bool:
        gradients = [each.grad for each in self._trainer.model.parameters() if each.grad is not None]
        gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        shards = [each.to_local() if hasattr(each, "to_local") else each for each in gradients]
        # The largest value, since a sum of squares can overflow though every gradient is finite.
        largest = torch.nn.utils.get_total_norm([each for each in shards if each.numel()], math.inf)
        bad = (~largest.isfinite()).float().to(self._trainer.args.device)
        return not (self._trainer.accelerator.reduce(bad) if self._trainer.is_fsdp_enabled else bad)

    def _stop(self, finding: Finding, batches: list[tuple[Any, Tensor]]) -> None:
        guilty = [batch for batch, loss in batches if not bool(loss.isfinite().all())] or [
            batch for batch, _ in batches
        ]
        rows = sorted({row for batch in guilty for row in self.scan.training_rows_in(batch)}) if self.scan else []
        examples = tuple(Example("train", row=row, detail="is in that step") for row in rows[:MAX_EXAMPLES])
        located = replace(finding, count=len(rows) or 1, examples=examples)
        self._trainer.model.zero_grad()
        raise SafetrainError(Report([located], status="failed"))

"""Each step's micro-batches, made while a GPU is still busy with the step before."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from safetrain.checks.custom_collator import CustomCollator
from safetrain.tasks.core.batch import Batch
from safetrain.training.job import Job


class Prefetcher:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self._device = device
        # On a CPU a second thread would take its core from the step. Somebody's own collator draws from the same
        # generators as dropout does.
        ahead = device.type != "cpu" and not isinstance(job.collate, CustomCollator)
        self._pool = ThreadPoolExecutor(1, "safetrain-prefetcher") if ahead else None
        self._next: dict[tuple[int, int], Future[list[Batch]]] = {}

    def batches(self, step: int) -> list[Batch]:
        job = self._job
        if self._pool is None:
            return job.step_batches(step)
        # What was made under another budget is of no use.
        made = self._next.get((step, job.token_budget)) or self._pool.submit(self._make, step)
        self._next = (
            {(step + 1, job.token_budget): self._pool.submit(self._make, step + 1)} if step < job.plan.steps else {}
        )
        return made.result()

    def _make(self, step: int) -> list[Batch]:
        batches = self._job.step_batches(step)
        if self._device.type != "cuda":
            return batches
        with torch.cuda.device(self._device):  # A new thread would otherwise open a context on the first GPU.
            return [batch.pinned() for batch in batches]

"""The best validation so far: its scores, its weights if they are to be kept, and how long ago it was."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from safetrain.config.metrics import Metric
from safetrain.models.mapped import Scratch
from safetrain.strategies.base import Strategy
from safetrain.training.job import Job


@dataclass
class Best:
    """`weights` are the trained ones, on rank 0. `stale` counts the validations since, up to step `judged`."""

    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    stale: int = 0
    judged: int = 0
    weights: dict[str, Tensor] = field(default_factory=dict)

    def update(self, job: Job, strategy: Strategy, step: int, metrics: dict[str, float]) -> None:
        settings = job.config.eval
        if (not settings.keep_best and settings.patience is None) or step == self.judged:
            return
        if settings.metric not in metrics:
            return
        self.judged = step
        # Ranks on unlike machines might round a score differently, and must not part ways over it.
        metrics = job.group.exchange(metrics)[0]
        if not self.is_beaten_by(metrics, job.task.objective):
            self.stale += 1
            return
        self.step = step
        self.metrics = metrics
        self.stale = 0
        if settings.keep_best:
            scratch = job.task.spec.scratch if strategy.shards_state else Scratch()
            self.weights = strategy.full_state_dict(scratch, frozen_too=False)
            if job.group.world.is_main:
                scratch.clear()

    def is_beaten_by(self, metrics: dict[str, float], objective: Metric) -> bool:
        sign = -1 if objective.lower_is_better else 1
        return sign * metrics.get(objective.name, math.nan) > (
            sign * self.metrics[objective.name] if self.metrics else -math.inf
        )

    def is_out_of_patience(self, job: Job) -> bool:
        return job.config.eval.patience is not None and self.stale >= job.config.eval.patience

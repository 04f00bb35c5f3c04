"""The training loop."""

import time
from typing import Protocol

from safetrain.ranks.pulse import TRAINING
from safetrain.strategies.base import Engine
from safetrain.training.best import Best
from safetrain.training.evaluation import evaluate, rows_to_score
from safetrain.training.job import Job
from safetrain.training.step import StepResult, run_step


class Observer(Protocol):
    def stepped(self, result: StepResult, seconds: float) -> None: ...

    def evaluating(self, split: str) -> None: ...

    def evaluated(self, step: int, split: str, metrics: dict[str, float]) -> None: ...


def fit(job: Job, engine: Engine, observer: Observer, best: Best) -> int:
    """Returns the last step. The planned last one is left for the caller to score."""
    plan, every = job.plan, job.config.eval.every
    interval = plan.steps_per_epoch if every == "epoch" else every
    clock = time.perf_counter()
    for step in range(1, plan.steps + 1):
        job.group.pulse.enter(TRAINING)
        result = run_step(job, engine, step)
        started, clock = clock, time.perf_counter()
        observer.stepped(result, clock - started)
        if step % interval == 0 and step < plan.steps:
            validate(job, engine, observer, step, best)
            if best.is_out_of_patience(job):
                return step
            clock = time.perf_counter()
    return plan.steps


def validate(job: Job, engine: Engine, observer: Observer, step: int, best: Best) -> None:
    if "validation" in job.splits:
        best.judge(job, engine, step, score(job, engine, observer, step, "validation"))


def score(job: Job, engine: Engine, observer: Observer, step: int, split: str) -> dict[str, float]:
    job.group.pulse.enter("evaluation", step)
    observer.evaluating(split)
    observer.evaluated(step, split, metrics := evaluate(job, engine, split, rows_to_score(job, split)))
    return metrics

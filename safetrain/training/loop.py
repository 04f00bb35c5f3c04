"""The training loop."""

import time
from typing import Protocol

from safetrain.ranks.pulse import TRAINING
from safetrain.strategies.base import Engine
from safetrain.training.evaluation import evaluate, rows_to_score
from safetrain.training.job import Job
from safetrain.training.step import StepResult, run_step


class Observer(Protocol):
    def stepped(self, result: StepResult, seconds: float) -> None: ...

    def evaluating(self, split: str) -> None: ...

    def evaluated(self, step: int, split: str, metrics: dict[str, float]) -> None: ...


def fit(job: Job, engine: Engine, observer: Observer) -> None:
    plan, every = job.plan, job.config.eval.every
    interval = plan.steps_per_epoch if every == "epoch" else every
    clock = time.perf_counter()
    for step in range(1, plan.steps + 1):
        job.group.pulse.enter(TRAINING)
        result = run_step(job, engine, step)
        started, clock = clock, time.perf_counter()
        observer.stepped(result, clock - started)
        if step % interval == 0 and step < plan.steps:
            score(job, engine, observer, step, "validation")
            clock = time.perf_counter()


def score(job: Job, engine: Engine, observer: Observer, step: int, split: str) -> None:
    if split in job.splits:
        job.group.pulse.enter("evaluation", step)
        observer.evaluating(split)
        observer.evaluated(step, split, evaluate(job, engine, split, rows_to_score(job, split)))

"""All scores of a split: the loss, the task's own, those of generated answers, and those of `eval.metrics`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from safetrain.checks.waivers import waive
from safetrain.config.metrics import Metric
from safetrain.data.rows import Ints, Rows
from safetrain.findings import Finding, SafetrainError
from safetrain.findings.text import listed
from safetrain.scores.statistic import Floats, Statistic, constant, over_targets
from safetrain.strategies.base import Strategy
from safetrain.tasks.core.base import Outputs, Scores, by_record
from safetrain.training.evaluation import Advance, GiveUp, RowTerms, infer
from safetrain.training.generation import (
    Generated,
    answer_scores,
    generate,
    generates,
    generates_in_each_validation,
    prompts_of,
)
from safetrain.training.job import Job

MetricInput = tuple[int, Any, Any]


@dataclass(frozen=True)
class Evaluation:
    """The scores of a split. `outputs` holds what the task kept of each row, by the row's index.

    `scores` are the `metrics` in a form that can be resampled, and `answers` are what a language model wrote.
    """

    split: str
    metrics: dict[str, float]
    outputs: Outputs
    scores: Scores = field(default_factory=dict)
    answers: Sequence[Generated] = ()
    # Of functions in `eval.metrics` that raised.
    failures: Sequence[Finding] = ()
    # What those functions were given: each record's row, prediction and reference.
    metric_inputs: Sequence[MetricInput] = ()


def evaluate(
    job: Job, strategy: Strategy, split: str, indices: Ints, advance: Advance = None, give_up: GiveUp = None
) -> Evaluation:
    evaluation = score_rows(job, strategy, split, indices, advance, give_up)
    if generates_in_each_validation(job):
        answers = generate(job, strategy, prompts_of(job, split, indices), None, give_up)
        evaluation = with_answers(job, evaluation, answers)
    return evaluation


def score_rows(
    job: Job, strategy: Strategy, split: str, indices: Ints, advance: Advance = None, give_up: GiveUp = None
) -> Evaluation:
    """A mixture's scores are over all of its rows, and are followed by each source's, such as `reviews/loss`."""
    rows = job.splits[split]
    losses, outputs = infer(job, strategy, split, indices, advance, give_up)
    scores: Scores = {}
    for (prefix, is_own), value in zip(sources_of(rows), [losses.whole, *losses.by_source], strict=False):
        own = {index: output for index, output in outputs.items() if is_own(index)}
        if own:
            loss = _loss(value, losses.by_row, list(own))
            scores |= prefixed(prefix, {"loss": loss, **job.task.score_split(rows, own, loss)})
    evaluation = _with_scores(Evaluation(split, {}, outputs), scores)
    if generates(job) or not job.task.extra_metrics:
        return evaluation
    pairs = ((min(own), job.task.prediction_and_reference(rows, own)) for own in by_record(rows, outputs).values())
    return _with_extra(job, evaluation, [(row, *pair) for row, pair in pairs if pair])


def with_answers(job: Job, evaluation: Evaluation, answers: Sequence[Generated]) -> Evaluation:
    scores: Scores = {}
    for prefix, is_own in sources_of(job.splits[evaluation.split]):
        own = [each for each in answers if is_own(each.row)]
        scores |= prefixed(prefix, answer_scores(own, job.config.eval.answer_pattern)) if own else {}
    evaluation = _with_scores(replace(evaluation, answers=answers), scores)
    return _with_extra(job, evaluation, [(each.row, each.text, each.reference) for each in answers])


def sources_of(rows: Rows) -> Iterator[tuple[str, Callable[[int], bool]]]:
    """Yields the prefix of the scores and a test of a row's index: for the whole split, then for each source."""
    yield "", range(len(rows)).__contains__
    for number, name in enumerate(rows.members if len(rows.members) > 1 else ()):
        yield f"{name}/", range(*rows.member_starts[number : number + 2].tolist()).__contains__


def prefixed(prefix: str, scores: Scores) -> Scores:
    return {prefix + name: each for name, each in scores.items()}


def tell_failures(job: Job, evaluation: Evaluation) -> None:
    """Once training has begun, a metric that raises costs only its own score."""
    failures = list(evaluation.failures)
    metric = job.config.eval.metric
    if evaluation.split == "validation" and metric not in evaluation.metrics:
        message = f"a validation has no score {metric}, so it cannot be the best one"
        failures.append(Finding("metric-failed", "warning", message, f"choose from {listed(evaluation.metrics, 20)}"))
    new = [each for each in failures if each.message not in job.failed_metrics]
    job.failed_metrics.update(each.message for each in new)
    job.tell([waive(replace(each, severity="warning"), job.config.checks) for each in new])


def _with_scores(evaluation: Evaluation, scores: Scores) -> Evaluation:
    metrics = evaluation.metrics | {name: each.value for name, each in scores.items()}
    return replace(evaluation, metrics=metrics, scores=evaluation.scores | scores)


def extra_scores(job: Job, metric_inputs: Sequence[MetricInput]) -> tuple[Scores, list[Finding]]:
    """Calls the functions of `eval.metrics`. A score with a name that is taken is prefixed with its function's."""
    scores: Scores = {}
    failures = []
    for metric in job.task.extra_metrics:
        try:
            own = metric.statistics(*map(list, zip(*metric_inputs, strict=True)))
        except SafetrainError as error:
            failures += error.report.findings
            continue
        used = {*(each.name for each in job.task.reported), *scores, "step", "split"}
        named = {f"{metric.metric.name}/{name}" if name in used else name: each for name, each in own.items()}
        job.task.returned_metrics |= {name: Metric(name, metric.metric.lower_is_better) for name in named}
        scores |= named
    return scores, failures


def _with_extra(job: Job, evaluation: Evaluation, metric_inputs: Sequence[MetricInput]) -> Evaluation:
    """Only rank 0 calls the user's functions."""
    if not job.task.extra_metrics or not metric_inputs:
        return evaluation
    scores, failures = extra_scores(job, metric_inputs) if job.group.world.is_main else ({}, [])
    values = {name: each.value for name, each in scores.items()}
    values, job.task.returned_metrics = job.group.gather((values, job.task.returned_metrics))[0]
    scores = {name: scores.get(name, constant(value)) for name, value in values.items()}
    return _with_scores(replace(evaluation, failures=failures, metric_inputs=metric_inputs), scores)


def _loss(value: float, terms: Mapping[str, RowTerms], indices: list[int]) -> Statistic:
    """The rows' own losses say how a resample's differs. The value stays the model's, with whatever it adds."""
    if not terms or not all(index in term for term in terms.values() for index in indices):
        return constant(value)
    tables = (np.array([term[index] for index in indices]) for term in terms.values())
    means = [over_targets(indices, table[:, 0], table[:, 1]) for table in tables]
    whole = sum(each.value for each in means)
    if not math.isfinite(whole):
        return constant(value)

    def compute(counts: Floats) -> Floats:
        return np.asarray(value + (np.sum([each.compute(counts) for each in means], axis=0) - whole))

    return Statistic(indices, compute, "positive", over=" ".join(each.over for each in means))

"""The dry run's part of scoring: whatever would fail in a validation fails before step 1."""

import numpy as np

from safetrain.findings import Finding, usage_error
from safetrain.findings.text import listed
from safetrain.strategies.base import Strategy
from safetrain.tasks.metrics.texts import CALL_METRICS, TEXT_METRICS, calls_in
from safetrain.tasks.preprocessing.causal_rows import REFERENCE
from safetrain.training.evaluation import rows_to_score, run_largest_batch
from safetrain.training.generation import generate, generates, generates_in_each_validation, prompts_of
from safetrain.training.job import Job
from safetrain.training.scoring import score_rows, with_answers

_LONGEST_ROWS = 2
# A user's function may need several classes.
_ROWS_FOR_OWN_METRICS = 32
_PROMPTS = 2
_NEW_TOKENS = 2


def rehearse_scoring(job: Job, strategy: Strategy, split: str) -> list[Finding]:
    """Scores the longest rows and the largest batch. A language model also writes the start of two answers."""
    indices = np.argsort(-job.lengths[split].sum(axis=1), kind="stable")[:_LONGEST_ROWS]
    if job.task.extra_metrics:
        indices = np.union1d(indices, np.linspace(0, len(job.splits[split]) - 1, _ROWS_FOR_OWN_METRICS, dtype=np.int64))
    evaluation = score_rows(job, strategy, split, indices)
    # Ranks in lockstep cannot go on after one of them has failed to generate.
    must_work = job.config.eval.generate != "auto" or job.task.extra_metrics or job.in_lockstep
    if generates_in_each_validation(job) or (generates(job) and must_work):
        prompts = prompts_of(job, split, indices, _PROMPTS)
        for each in prompts:  # Each has a copy of the task.
            each.task.options = each.task.options.updated({"generate.max_new_tokens": _NEW_TOKENS})
        evaluation = with_answers(job, evaluation, generate(job, strategy, prompts))
    run_largest_batch(job, strategy, split)
    metric = job.config.eval.metric
    is_known = metric in evaluation.metrics or metric in [each.name for each in job.task.reported]
    has_failed = job.group.gather(bool(evaluation.failures))[0]
    if not is_known and not has_failed:
        raise usage_error(f"this run has no metric {metric}", f"choose from {listed(evaluation.metrics, 20)}")
    return list(evaluation.failures)


def require_selection_metric(job: Job) -> None:
    """Refuses an `eval.metric` that needs answers which this run will not generate."""
    task = job.task
    metric = job.config.eval.metric
    if task.objective not in (*TEXT_METRICS, *CALL_METRICS, *(each for each in task.reported if each.name == "bleu")):
        return
    if task.head.is_lm_head and job.config.eval.generate is False:
        raise usage_error(f"eval.metric={metric} scores generated answers", "remove eval.generate=false")
    if task.predicts_next and not generates(job):
        raise usage_error(f"these rows have no answers, so no {metric}", "eval.metric=loss")
    if task.objective in CALL_METRICS and "validation" in job.splits:
        prompts = prompts_of(job, "validation", rows_to_score(job, "validation"))
        references = (each.rows.record(at, [REFERENCE])[REFERENCE] for each in prompts for at in each.chosen.tolist())
        if not any(map(calls_in, references)):
            raise usage_error(f"no scored answer has a tool call in JSON, so there is no {metric}", "eval.metric=loss")

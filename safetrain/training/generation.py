"""Having a causal language model answer the prompts of a scored split, and scoring what it writes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from safetrain.checks.custom_collator import CustomCollator
from safetrain.data.cache import cache_key
from safetrain.data.rows import Ints, Rows
from safetrain.scores.statistic import mean
from safetrain.strategies.base import Strategy
from safetrain.tasks.causal_lm import CausalLM
from safetrain.tasks.core.base import Scores
from safetrain.tasks.metrics.texts import CALL_METRICS, TEXT_METRICS, answer_in, call_scores, text_scores
from safetrain.tasks.preprocessing.causal_rows import PROBLEM, QUESTION, REFERENCE
from safetrain.training.evaluation import Advance, GiveUp, infer
from safetrain.training.fast_paths.paths import FastPaths
from safetrain.training.job import Job

_USUAL_ANSWERS = 64
_TRAINING_ANSWERS_COUNTED = 200


@dataclass(frozen=True)
class Prompts:
    """One source's prompts. `chosen` are those to answer, and `origins` has each one's index in the scored split."""

    task: CausalLM
    rows: Rows
    chosen: Ints
    origins: Ints


@dataclass(frozen=True)
class Generated:
    """`row` is the index in the scored split of the row that the prompt is from."""

    row: int
    question: str
    reference: str
    text: str
    ended: bool


def why_not_generated(job: Job) -> str:
    """Is empty if some of the job's rows can be scored by generating."""
    if isinstance(job.collate, CustomCollator):
        return "a collator of your own makes the batches"
    reasons = [
        task.why_no_answers if isinstance(task, CausalLM) else f"{task.name} has no answers to generate"
        for task, _ in next(iter(job.records.values()))
    ]
    return reasons[0] if all(reasons) else ""


def generates(job: Job) -> bool:
    return job.config.eval.generate is not False and not why_not_generated(job)


def generates_in_each_validation(job: Job) -> bool:
    """It does if the user has asked for that, or if `eval.metric` names a score of the answers."""
    settings = job.config.eval
    needing_none = {metric.name for metric in job.task.reported if metric not in (*TEXT_METRICS, *CALL_METRICS)}
    return generates(job) and (settings.generate is True or settings.metric not in needing_none)


def most_answers(job: Job) -> int | None:
    asked = job.config.eval.generate
    if asked is True:
        return None
    return _USUAL_ANSWERS if asked == "auto" else asked


def prompts_of(job: Job, split: str, indices: Ints, most: int | None = None) -> list[Prompts]:
    """Returns at most `most` prompts of those rows; by default as many as `eval.generate` says.

    The sample depends on the data and `data.split_seed` alone, so two runs answer the same prompts.
    """
    most = most or most_answers(job)
    random = np.random.default_rng(job.config.data.split_seed)
    whole = job.splits[split]
    sources = [
        (task, records, rows, start)
        for (task, records), rows, start in zip(job.records[split], whole.by_source, whole.member_starts, strict=False)
        if isinstance(task, CausalLM) and not task.why_no_answers
    ]
    places = [
        np.unique(rows.places[indices[(start <= indices) & (indices < start + len(rows))] - start])
        for _, _, rows, start in sources
    ]
    found = []
    for (task, records, rows, start), own in zip(sources, _sample(places, most, random), strict=True):
        if len(own):
            answering = task.for_answers()
            encoded = answering.encode(records.select(records.of_records(own)).alone())[0]
            usable = np.flatnonzero(encoded.filled(REFERENCE) & ~encoded.filled(PROBLEM)) if len(encoded) else own[:0]
            found.append(Prompts(answering, encoded, usable, start + rows.places.searchsorted(encoded.places)))
    chosen = _sample([each.chosen for each in found], most, random)
    return [replace(each, chosen=own) for each, own in zip(found, chosen, strict=True) if len(own)]


def _sample(parts: Sequence[Ints], most: int | None, random: np.random.Generator) -> list[Ints]:
    """Draws from all parts together."""
    starts = np.cumsum([0, *map(len, parts)])
    if most is None or most >= starts[-1]:
        return list(parts)
    is_drawn = np.isin(np.arange(starts[-1]), random.choice(starts[-1], most, replace=False))
    return [part[own] for part, own in zip(parts, np.split(is_drawn, starts[1:-1]), strict=True)]


def generate(
    job: Job,
    strategy: Strategy,
    prompts: Sequence[Prompts],
    advance: Advance = None,
    give_up: GiveUp = None,
    may_fail: bool = False,
) -> list[Generated]:
    """The prompts are batched by length and dealt to the ranks, as in `predict`. Every rank gets all answers."""
    assert not isinstance(job.collate, CustomCollator)
    answers: list[Generated] = []

    def advance_all(done: int) -> None:
        if advance:
            advance(len(answers) + done)

    for each in prompts:
        rows = each.rows
        collate = job.collate.for_task(each.task)
        answering = replace(job, task=each.task, splits={rows.split: rows}, collate=collate, fast=FastPaths())
        if job.in_lockstep:  # Such ranks cannot split a batch whose answers outgrow the memory.
            prompt = rows.lengths("input_ids")[each.chosen].min()
            share = prompt / (prompt + int(each.task.options.generate.max_new_tokens))
            answering.token_budget = max(int(job.token_budget * share), 1)
        outputs = infer(answering, strategy, rows.split, each.chosen, advance_all, give_up, may_fail)[1]
        for index, output in outputs.items():
            question, reference = rows.record(index, [QUESTION, REFERENCE]).values()
            text = each.task.prediction(rows, {index: output})["prediction"]
            answers.append(Generated(int(each.origins[index]), question, reference, text, output.ended))
    return answers


def answer_scores(answers: Sequence[Generated], pattern: str | None) -> Scores:
    rows = [each.row for each in answers]
    texts = [each.text for each in answers]
    references = [each.reference for each in answers]
    ended = mean(rows, [each.ended for each in answers])
    scores = {**text_scores(rows, texts, references, pattern), "ended": ended, **call_scores(rows, texts, references)}
    asked = cache_key([(each.question, each.reference) for each in answers])
    return {name: replace(each, over=asked) for name, each in scores.items()}


def commonest_answer(job: Job, split: str) -> str:
    """Returns a text with the answer that is commonest in a sample of that split."""
    pattern = job.config.eval.answer_pattern
    sample = prompts_of(job, split, np.arange(len(job.splits[split])), _TRAINING_ANSWERS_COUNTED)
    texts = [each.rows.record(index, [REFERENCE])[REFERENCE] for each in sample for index in each.chosen.tolist()]
    counts = Counter(answer_in(text, pattern) or text for text in texts)
    return str(max(texts, key=lambda text: counts[answer_in(text, pattern) or text], default=""))

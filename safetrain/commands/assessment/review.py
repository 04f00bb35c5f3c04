"""What to look at in a scored split: weak classes, confusions, calibration, the worst mistakes and the answers."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safetrain.commands.assessment.records import Record
from safetrain.findings import Report
from safetrain.findings.text import abridged, listed
from safetrain.tasks.classification import Classification
from safetrain.tasks.core.base import Answer
from safetrain.tasks.metrics.classes import best_threshold, calibration
from safetrain.tasks.metrics.texts import is_exact, rouge_l
from safetrain.tasks.multilabel import Multilabel
from safetrain.training.generation import Generated
from safetrain.training.job import Job
from safetrain.training.scoring import Evaluation

_MISTAKES = 20
_FEWEST_ROWS_OF_A_CLASS = 3
_ANSWERS = 64
_SHOWN_CHARACTERS = 400
_ANSWER_CHARACTERS = 1500
# What scores.json keeps, for `compare` to show the rows that changed.
_ROWS_KEPT = 20_000
_KEPT_CHARACTERS = 160

Answered = Sequence[tuple[Record, Answer]]


def with_verdicts(job: Job, evaluation: Evaluation, records: Sequence[Record]) -> Answered:
    """Pairs each record with what the model made of it, where the task has such a thing."""
    rows = job.splits[evaluation.split]
    each = ((own, job.task.answers(rows, {at: evaluation.outputs[at] for at in own.indices})) for own in records)
    return [(record, answer) for record, answer in each if answer is not None]


def review(report: Report, job: Job, evaluation: Evaluation, answers: Answered) -> None:
    report.reviewed = evaluation.split
    report.classes = _classes([answer for _, answer in answers])
    worst = heapq.nlargest(_MISTAKES, (pair for pair in answers if pair[1].error > 0), lambda pair: pair[1].error)
    report.mistakes = [_shown(record, answer, _SHOWN_CHARACTERS) for record, answer in worst]
    if isinstance(job.task, Classification):
        _review_classes(report, job.task, job, evaluation)
    elif isinstance(job.task, Multilabel):
        true, scores = job.task.true_and_scores(job.splits[evaluation.split], evaluation.outputs)
        report.calibration = calibration(scores.ravel(), true.ravel())
        columns = zip(job.task.classes.names, true.T, scores.T, strict=True)
        report.thresholds = {name: best_threshold(*own) for name, *own in columns}
    if evaluation.split != "validation":
        report.thresholds = {}


def never_predicted(report: Report) -> list[str]:
    """Returns a line about the classes that no row was given, which a good overall score can hide."""
    given = {cell["given"] for cell in report.confusion}
    expected: Counter[str] = Counter()
    for cell in report.confusion:
        expected[cell["expected"]] += cell["count"]
    lost = [name for name, count in expected.most_common() if name not in given and count >= _FEWEST_ROWS_OF_A_CLASS]
    return [f"never predicted, although {report.reviewed} rows have them: {listed(lost, 8)}"] if lost else []


def _review_classes(report: Report, task: Classification, job: Job, evaluation: Evaluation) -> None:
    indices, true, predicted = task.true_and_predicted(job.splits[evaluation.split], evaluation.outputs)
    if not indices:
        return
    names = task.classes.names
    outputs = [evaluation.outputs[index] for index in indices]
    cells = sorted(Counter(zip(true.tolist(), predicted.tolist(), strict=True)).items())
    report.confusion = [{"expected": names[a], "given": names[b], "count": count} for (a, b), count in cells]
    report.calibration = calibration(np.array([each.probability for each in outputs]), true == predicted)
    if len(names) == 2:
        positive = 0 if np.count_nonzero(true) > len(true) / 2 else 1  # The rarer class.
        scores = np.nan_to_num([each.probabilities[positive] for each in outputs])
        report.thresholds = {names[positive]: best_threshold(true == positive, scores)}


def _classes(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    wanted = Counter(name for each in answers for name, _ in each.wanted)
    found = Counter(name for each in answers for name, _ in each.found)
    right = Counter(name for each in answers for name, _ in each.wanted & each.found)
    return [
        {
            "class": name,
            "support": wanted[name],
            "precision": right[name] / max(found[name], 1),
            "recall": right[name] / max(wanted[name], 1),
            "f1": 2 * right[name] / (wanted[name] + found[name]),
        }
        for name in sorted(wanted | found)
    ]


def _shown(record: Record, answer: Answer, width: int) -> dict[str, Any]:
    texts = {"input": record.text, "expected": answer.expected, "given": answer.given}
    return record.place | {name: abridged(text, width) for name, text in texts.items()}


def generated_texts(evaluation: Evaluation, answers: Answered) -> list[Generated]:
    """Returns the texts that the model has generated, for a causal model or for one with a decoder."""
    if "ended" in evaluation.metrics and not evaluation.answers:
        return [
            Generated(each.indices[0], each.text, own.expected, own.given, evaluation.outputs[each.indices[0]].ended)
            for each, own in answers
        ]
    return list(evaluation.answers)


def side_by_side(
    records: Mapping[int, Record], after: Sequence[Generated], before: Sequence[Generated], pattern: str | None
) -> list[dict[str, Any]]:
    """Puts the answers before and after training beside their references. `records` are by their rows' indices."""
    shown = []
    for at, each in enumerate(after[:_ANSWERS]):
        texts = {"input": each.question, "expected": each.reference, "given": each.text}
        texts |= {"before": before[at].text} if before else {}
        facts = {"exact": is_exact(each.text, each.reference, pattern), "ended": each.ended}
        cut = {name: abridged(text, _ANSWER_CHARACTERS) for name, text in texts.items()}
        shown.append(records[each.row].place | cut | facts)
    return shown


def kept_answers(
    records: Mapping[int, Record], answers: Answered, generated: Sequence[Generated], pattern: str | None
) -> list[dict[str, Any]]:
    """A generated answer is right or wrong by the `pattern`. Without one, its error is what its ROUGE-L lacks."""

    def error(each: Generated) -> float:
        return 1 - (is_exact(each.text, each.reference, pattern) if pattern else rouge_l(each.text, each.reference))

    if generated:
        answers = [(records[each.row], Answer(each.reference, each.text, error(each))) for each in generated]
    return [_shown(*pair, _KEPT_CHARACTERS) | {"error": float(pair[1].error)} for pair in answers[:_ROWS_KEPT]]

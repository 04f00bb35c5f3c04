"""What the tasks that predict words share: their scores, their columns and how a row is shown."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc
from torch import Tensor

from safetrain.data.columns import find_column, text_columns
from safetrain.data.names import SOURCES_AND_TARGETS, named_pair, normalised
from safetrain.data.rows import Ints, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import SafetrainError, refusal
from safetrain.findings.commands import override
from safetrain.findings.text import listed
from safetrain.models.hub import Tokenizer
from safetrain.scores.statistic import Statistic, over_targets, ratio
from safetrain.tasks.core.base import EVALUATION_SEED, Answer, BaseTask, Scores
from safetrain.tasks.core.losses import TokenScores

_BLANK = Cause("rows-skipped", "blank text is left out", "blank texts are left out", severity="note")
_SHOWN_CHARACTERS = 320
# Generation may run this much longer than the longest training target.
_GENERATION_SLACK = 1.25
_USUAL_NEW_TOKENS = 256
_ROWS_COUNTED = 2000


def token_hits(output: Any, labels: Tensor) -> list[tuple[int, int]]:
    """For each row, how many of its targets were the top prediction, and how many it has."""
    best = output.best_tokens if isinstance(output, TokenScores) else output.logits.argmax(-1)
    assert best is not None
    hits = (best[:, : labels.shape[1]] == labels).sum(1)
    targets = (labels >= 0).sum(1)
    return list(zip(hits.tolist(), targets.tolist(), strict=True))


def token_accuracy(hits: Mapping[int, tuple[int, int]]) -> Statistic:
    right, total = np.array(list(hits.values())).T
    return over_targets(list(hits), right, total)


def token_frequencies(task: BaseTask, rows: Rows, indices: list[int], train: Rows, accuracy: str) -> dict[str, Scores]:
    """Scores a model that knows only how often each token is a target, in a sample of the training rows."""
    if task.options.has_custom_collator or not task.spec.vocab_size:
        return {}

    def targets(own: Rows, index: int) -> Ints:
        labels = task.example(own, index, EVALUATION_SEED)["labels"][int(task.predicts_next) :]
        return np.asarray(labels[labels >= 0], np.int64)

    sample = np.unique(np.linspace(0, len(train) - 1, _ROWS_COUNTED, dtype=np.int64)).tolist()
    scored = [targets(rows, index) for index in indices]
    size = max(task.spec.vocab_size, *(int(own.max(initial=0)) + 1 for own in scored))
    counts = np.bincount(np.concatenate([targets(train, index) for index in sample]), minlength=size)
    # Witten-Bell smoothing: each distinct token that was seen adds one count, which all tokens share.
    smoothed = counts + max(int(np.count_nonzero(counts)), 1) / len(counts)
    surprise = -np.log(smoothed / smoothed.sum())
    sizes = list(map(len, scored))
    loss = ratio(indices, [surprise[own].sum() for own in scored], sizes, "positive")
    hits = ratio(indices, [np.count_nonzero(own == counts.argmax()) for own in scored], sizes)
    scores = {"loss": loss, "perplexity": perplexity(loss), accuracy: hits}
    reported = {metric.name for metric in task.reported}
    return {"token frequencies": {name: each for name, each in scores.items() if name in reported}}


def hits_and_targets(hits: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Sums what `token_hits` gave for the rows of one record."""
    pairs = list(hits)
    return sum(right for right, _ in pairs), sum(total for _, total in pairs)


def missed_tokens(hits: Iterable[tuple[int, int]]) -> Answer:
    right, total = hits_and_targets(hits)
    return Answer(f"{total} tokens", f"{right} of them right", (total - right) / (total + 1))


def perplexity(loss: Statistic) -> Statistic:
    return loss.mapped(lambda values: np.exp(np.minimum(values, 700)))


def new_tokens(longest_target: int | None, limit: int | None) -> int:
    """What `generate.max_new_tokens=auto` picks."""
    wanted = _USUAL_NEW_TOKENS if longest_target is None else int(_GENERATION_SLACK * longest_target) + 1
    return min(wanted, limit or wanted)


def blank_texts(rows: Rows) -> list[Violation]:
    blank = rows.where("text", lambda array: pc.equal(pc.utf8_trim_whitespace(array), "").fill_null(False), "blank")
    return violations_at(_BLANK, rows, blank, rows.example, drops=True)


def source_and_target(source: Source, text: Any, target: str | None) -> tuple[tuple[str, ...], str]:
    """The columns to read and to write, of which the user may have named either."""
    if text is None and target is None:
        pair = named_pair(source.columns, SOURCES_AND_TARGETS)
        if not pair:
            raise _unclear(source)
        return pair[:1], pair[1]
    target = find_column(source, "data.target", target) if target else None
    texts = text_columns(source, text, (target or "",))
    others = [column for column in source.columns if column not in texts]
    named = [column for column in others if any(normalised(column) == second for _, second in SOURCES_AND_TARGETS)]
    if target is None and len(named or others) != 1:
        raise _unclear(source)
    return texts, target or (named or others)[0]


def source_alone(source: Source, text: Any) -> tuple[str, ...]:
    """The column to read, in rows that may or may not have their targets."""
    pair = named_pair(source.columns, SOURCES_AND_TARGETS)
    return pair[:1] if pair and text is None else text_columns(source, text)


def _unclear(source: Source) -> SafetrainError:
    columns = source.columns
    fix = "give the targets in a second file with data.target_file"
    if len(columns) > 1:
        fix = f"name them, as in {override('data.text', columns[-2])} {override('data.target', columns[-1])}"
    message = f"cannot tell which columns of {source.file} hold the source and the target"
    return refusal("missing-column", message, fix, f"its columns are {listed(columns, 20)}")


def marked(tokenizer: Tokenizer | None, ids: Ints, trained: Iterable[bool]) -> str:
    """A row's text with what is trained in ⟦double brackets⟧. Long stretches lose their middle."""
    parts = []
    for is_trained, run in groupby(zip(ids.tolist(), trained, strict=True), key=lambda pair: bool(pair[1])):
        tokens = [token for token, _ in run]
        text = str(tokens) if tokenizer is None else tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(parts if len(parts) < 8 else [*parts[:4], " ... ", *parts[-2:]])

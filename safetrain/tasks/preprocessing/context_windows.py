"""A question and its context into token ids. A long context becomes several overlapping rows."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from safetrain.findings import usage_error
from safetrain.models.hub import Tokenizer
from safetrain.tasks.metrics.answers import Answers
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, id_lists, origins, require_room

# For each token, where it starts and ends in the context; OUTSIDE for the question and the special tokens.
CHARACTER_STARTS = "character_starts"
CHARACTER_ENDS = "character_ends"
OUTSIDE = -1
# Set on a question's first row if no window holds the whole answer. That row's FULL_LENGTH is the question's.
ANSWER_LOST = "answer_lost"


def null_position(ids: Any, tokenizer: Tokenizer | None) -> int:
    """The token that stands for "no answer here"."""
    marks = [at for at, token in enumerate(ids) if tokenizer is not None and token == tokenizer.cls_token_id]
    return marks[0] if marks else 0


@dataclass(frozen=True)
class ContextWindows:
    max_length: int | None
    stride: int
    takes_segments: bool

    @property
    def longest_question(self) -> int | None:
        """The rest of the budget is the context's."""
        return self.max_length and self.max_length // 2

    def encode(self, tokenizer: Tokenizer, chunk: pa.RecordBatch) -> pa.RecordBatch:
        require_room(self.longest_question, tokenizer, pair=True)
        if self.max_length and self.stride >= self.max_length:
            raise usage_error(f"data.stride={self.stride} leaves a window no room", "lower data.stride")
        questions = [text.strip() for text in chunk["text"].to_pylist()]
        contexts = chunk["text_pair"].to_pylist()
        cells = chunk["label"].to_pylist() if "label" in chunk.schema.names else None
        encoded = tokenizer(questions, contexts, return_offsets_mapping=True, verbose=False)
        names = [name for name in ("input_ids", "token_type_ids") if name in encoded][: 1 + self.takes_segments]
        made: dict[str, list[Any]] = defaultdict(list)
        for parent, context in enumerate(contexts):
            sides = encoded.sequence_ids(parent)
            offsets = encoded["offset_mapping"][parent]
            span = _span(Answers.read(cells[parent], context), sides, offsets) if cells else None
            windows = self._windows(sides)
            holds = [span is not None and span[0] in kept and span[1] in kept for kept in windows]
            for nth, kept in enumerate(windows):
                made["parents"].append(parent)
                for name in names:
                    made[name].append([encoded[name][parent][at] for at in kept])
                for side, name in enumerate((CHARACTER_STARTS, CHARACTER_ENDS)):
                    made[name].append([offsets[at][side] if sides[at] == 1 else OUTSIDE for at in kept])
                null = null_position(made["input_ids"][-1], tokenizer)
                made["labels"].append([kept.index(at) for at in span] if span and holds[nth] else [null, null])
                made[FULL_LENGTH].append(0 if nth else sides.count(0))
                made[ANSWER_LOST].append(nth == 0 and span is not None and not any(holds))
        parents = made.pop("parents")
        columns = origins(chunk, parents) | {name: pa.array(made.pop(name)) for name in (FULL_LENGTH, ANSWER_LOST)}
        columns |= {name: chunk[name].take(parents) for name in ("text_pair", "label")[: 1 + bool(cells)]}
        return pa.record_batch(columns | {n: id_lists(each) for n, each in made.items() if cells or n != "labels"})

    def _windows(self, sides: list[int | None]) -> list[list[int]]:
        """The positions that each row keeps."""
        question, context, special = ([at for at, each in enumerate(sides) if each == side] for side in (0, 1, None))
        fixed = [*question[: self.longest_question], *special]
        room = (self.max_length or len(sides) + 1) - len(fixed)
        shared = min(self.stride, room * 2 // 3)
        starts = range(0, max(len(context) - shared, 1), room - shared)
        return [sorted(fixed + context[start : start + room]) for start in starts]


def _span(answers: Answers, sides: list[int | None], offsets: list[tuple[int, int]]) -> tuple[int, int] | None:
    """The answer's first and last token; positions that no window holds if it has none."""
    if not answers.texts:
        return None
    text = answers.texts[0]
    start = answers.start + len(text) - len(text.lstrip())
    end = answers.start + len(text.rstrip())
    inside = [at for at, (first, last) in enumerate(offsets) if sides[at] == 1 and last > start and first < end]
    return (inside[0], inside[-1]) if inside else (OUTSIDE, OUTSIDE)

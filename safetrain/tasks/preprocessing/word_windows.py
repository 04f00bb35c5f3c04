"""Sentences of words into token ids, with each word's first token marked. A long sentence becomes several rows."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa

from safetrain.data.cells import TEXTS
from safetrain.models.hub import Tokenizer
from safetrain.tasks.core.batch import IGNORED
from safetrain.tasks.preprocessing.tokenise import id_lists, origins, require_room

# For each word of a row, the position of its first token; NO_TOKEN for a word that the tokenizer drops.
WORD_STARTS = "word_starts"
NO_TOKEN = -1


@dataclass(frozen=True)
class WordWindows:
    """The words are tokenised as one text with spaces, which is how the trained model will meet them."""

    max_length: int | None
    tag_ids: Mapping[str, int]

    def encode(self, tokenizer: Tokenizer, chunk: pa.RecordBatch) -> pa.RecordBatch:
        require_room(self.max_length, tokenizer)
        sentences = chunk["words"].to_pylist()
        tags = chunk["label"].to_pylist() if "label" in chunk.schema.names else None
        encoded = tokenizer([" ".join(words) for words in sentences], return_offsets_mapping=True, verbose=False)
        made: dict[str, list[Any]] = defaultdict(list)
        for parent, words in enumerate(sentences):
            ids = encoded["input_ids"][parent]
            sides = encoded.sequence_ids(parent)
            inner = [position for position, side in enumerate(sides) if side is not None]
            before, after = (ids[: inner[0]], ids[inner[-1] + 1 :]) if inner else (ids, [])
            firsts = _first_tokens(words, [encoded["offset_mapping"][parent][position] for position in inner])
            room = (self.max_length or len(ids) + 1) - len(before) - len(after)
            for own, start, end in _windows(firsts, len(inner), room):
                starts = [NO_TOKEN if first == NO_TOKEN else first - start + len(before) for first in firsts[own]]
                made["parents"].append(parent)
                made["input_ids"].append(before + ids[len(before) + start : len(before) + end] + after)
                made[WORD_STARTS].append(starts)
                made["words"].append(words[own])
                if tags is not None:
                    made["label"].append(tags[parent][own])
                    labels = {
                        at: self.tag_ids.get(tag, IGNORED) for at, tag in zip(starts, tags[parent][own], strict=True)
                    }
                    made["labels"].append([labels.get(at, IGNORED) for at in range(len(made["input_ids"][-1]))])
        columns = origins(chunk, made.pop("parents"))
        columns |= {
            name: pa.array(each, TEXTS) if name in ("words", "label") else id_lists(each) for name, each in made.items()
        }
        return pa.record_batch(columns)


def _first_tokens(words: list[str], offsets: list[tuple[int, int]]) -> list[int]:
    starts = list(accumulate((len(word) + 1 for word in words), initial=0))
    firsts = [NO_TOKEN] * len(words)
    for position, (start, end) in enumerate(offsets):
        word = bisect_right(starts, end - 1) - 1
        # A token that is only the space before a word belongs to none.
        if start < end <= starts[word] + len(words[word]) and firsts[word] == NO_TOKEN:
            firsts[word] = position
    return firsts


def _windows(firsts: list[int], tokens: int, room: int) -> Iterator[tuple[slice, int, int]]:
    """Words and their tokens. Windows break between words; one word longer than a window loses its tail."""
    breaks = [(first, word) for word, first in enumerate(firsts) if first != NO_TOKEN]
    start = word = 0
    while tokens - start > room:
        nth = max(bisect_right(breaks, (start + room, len(firsts))) - 1, bisect_left(breaks, (start + 1, 0)))
        if nth >= len(breaks):
            break
        end, next_word = breaks[nth]
        yield slice(word, next_word), start, min(end, start + room)
        start = end
        word = next_word
    yield slice(word, None), start, min(tokens, start + room)

"""The answers to a question about a context: reading them, checking their offsets, and scoring a guess."""

import json
import re
import string
from collections import Counter
from dataclasses import dataclass
from typing import Any

from safetrain.data.readers.json_values import unquoted
from safetrain.findings.text import shorten

_PUNCTUATION = str.maketrans("", "", string.punctuation)


class BadAnswerError(ValueError):
    pass


@dataclass(frozen=True)
class Answers:
    """The first text is trained on, at `start`; all are accepted in scoring. No texts means that there is no answer."""

    texts: list[str]
    start: int = 0

    @classmethod
    def read(cls, cell: str, context: str) -> "Answers":
        """`cell` holds the user's columns: the answers, and perhaps their offsets."""
        texts, starts = _texts_and_starts(list(json.loads(cell).values()))
        if not all(isinstance(text, str | int) for text in texts):
            raise BadAnswerError(f"holds {shorten(repr(texts), 40)}, which is no answer text")
        texts = [str(text) for text in texts]
        if not texts or not texts[0].strip():
            return cls([])
        text = texts[0]
        given = starts[0] if starts else None
        found = f"it stands at {context.find(text)}" if text in context else "it is not in the context"
        if given in (None, ""):
            if text not in context:
                raise BadAnswerError(f"is {shorten(text, 40)!r}, and {found}")
            word = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
            return cls(texts, word.start() if word else context.find(text))
        start = int(float(given)) if re.fullmatch(r"\d{1,12}(\.0)?", str(given).strip()) else len(context)
        if not context.startswith(text, start):
            there = (
                f"holds {shorten(context[start : start + len(text)], 40)!r}"
                if start < len(context)
                else "is outside it"
            )
            raise BadAnswerError(
                f"is {shorten(text, 40)!r}, and offset {shorten(str(given))} of the context {there}; {found}"
            )
        return cls(texts, start)


def _texts_and_starts(cells: list[Any]) -> tuple[list[Any], list[Any]]:
    # In a table, "[1]" is more likely an answer than a list of one, unless the offsets are a list too.
    parsed = [unquoted(cell) for cell in cells]
    is_structure = isinstance(parsed[0], dict) or parsed[0] == [] or (len(cells) > 1 and isinstance(parsed[1], list))
    if is_structure or (isinstance(parsed[0], list) and isinstance(parsed[0][0], dict | str)):
        cells = parsed
    if isinstance(cells[0], dict):
        cells = [cells[0].get("text", {}), cells[0].get("answer_start")]
    elif isinstance(cells[0], list) and cells[0] and all(isinstance(each, dict) for each in cells[0]):
        cells = [[each.get(name) for each in cells[0]] for name in ("text", "answer_start")]
    texts, starts = ([] if cell is None else cell if isinstance(cell, list) else [cell] for cell in [*cells, None][:2])
    return texts, starts


def match(guess: str, accepted: list[str]) -> tuple[float, float]:
    """Exact match and word F1 against the closest answer, as SQuAD defines them."""
    words = _words(guess)
    answers = [each for each in map(_words, accepted) if each] or [[]]
    return float(words in answers), max(_f1(words, answer) for answer in answers)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _f1(guess: list[str], answer: list[str]) -> float:
    shared = (Counter(guess) & Counter(answer)).total()
    return 2 * shared / (len(guess) + len(answer)) if guess and answer else float(guess == answer)

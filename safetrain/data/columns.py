"""Which column plays which role: as the user said, or where one reading is clearly right."""

import re
from dataclasses import dataclass
from typing import Literal

from safetrain.data.source import Source
from safetrain.findings import SafetrainError, refusal
from safetrain.findings.text import listed, nearest, override

# In each of these, the first tuple's names win over the second's.
TEXT_NAMES = (("text",), ("sentence", "content", "review", "message", "utterance", "document", "body", "comment"))
LABEL_NAMES = (("label", "labels"), ("category", "class", "intent", "sentiment", "target", "topic"))
TEXT_PAIRS = (("text", "textpair"), ("sentence1", "sentence2"), ("sentencea", "sentenceb"), ("premise", "hypothesis"),
              ("question1", "question2"), ("text1", "text2"), ("question", "sentence"))  # fmt: skip
SOURCES_AND_TARGETS = (("source", "target"), ("text", "target"), ("src", "tgt"), ("input", "output"),
                       ("input", "target"), ("text", "summary"), ("document", "summary"), ("dialogue", "summary"),
                       ("article", "highlights"), ("question", "answer"), ("prompt", "completion"))  # fmt: skip
KNOWN_NAMES = frozenset(
    name for names in (*TEXT_NAMES, *LABEL_NAMES, *TEXT_PAIRS, *SOURCES_AND_TARGETS) for name in names
)

Kind = Literal["text", "any text", "class", "integers", "absent"]


@dataclass(frozen=True)
class Role:
    """The user's columns that fill one of ours, and what they must hold.

    "any text" may be blank. "absent" is a model input that the first rows lack, so that later rows must lack it too.
    """

    columns: tuple[str, ...]
    kind: Kind


def normalised(name: str) -> str:
    return re.sub(r"[\s_\-]", "", name.lower())


def is_tokenised(source: Source) -> bool:
    return "input_ids" in source.columns


def find_column(source: Source, key: str, wanted: str) -> str:
    """The column that the setting `key` means by a name, a dotted path or a position."""
    columns = source.columns
    if wanted in columns:
        return wanted
    if wanted.isdecimal() and int(wanted) < len(columns):
        return columns[int(wanted)]
    alike = [column for column in columns if normalised(column) == normalised(wanted)]
    if len(alike) == 1:
        return alike[0]
    guess = nearest(wanted, columns, cutoff=0.75)
    likely = [guess] if guess else label_candidates(source) if key == "data.label" else []
    raise _missing(source, f"{source.file} has no column {wanted}", key, likely or columns)


def text_columns(source: Source, given: str | list[str] | None, taken: tuple[str, ...] = ()) -> tuple[str, ...]:
    if given is not None:
        return tuple(find_column(source, "data.text", name) for name in ([given] if isinstance(given, str) else given))
    free = [column for column in source.columns if column not in taken]
    textual = [column for column in free if any(isinstance(cell, str) for cell in source.sample(column))]
    found = _named(free, TEXT_NAMES) or [column for column in textual if _is_prose(source, column)] or textual
    if len(found) != 1:
        raise _missing(source, f"cannot tell which column of {source.file} holds the text", "data.text", found)
    return (found[0],)


def label_candidates(source: Source, taken: tuple[str, ...] = ()) -> list[str]:
    free = [column for column in source.columns if column not in taken]
    return named_labels(source, taken) or [column for column in free if _is_classes(source, column)]


def named_labels(source: Source, taken: tuple[str, ...] = ()) -> list[str]:
    free = [column for column in source.columns if column not in taken]
    return _named(free, LABEL_NAMES) or [column for column in free if column in source.class_names]


def label_column(source: Source, given: str | None, taken: tuple[str, ...] = ()) -> str:
    if given is not None:
        return find_column(source, "data.label", given)
    found = label_candidates(source, taken)
    if len(found) != 1:
        others = [column for column in source.columns if column not in taken and not _is_prose(source, column)]
        raise _missing(
            source, f"cannot tell which column of {source.file} holds the label", "data.label", found or others
        )
    return found[0]


def named_pair(source: Source, pairs: tuple[tuple[str, str], ...]) -> tuple[str, str] | None:
    names = {normalised(column): column for column in source.columns}
    found = [(names[first], names[second]) for first, second in pairs if first in names and second in names]
    return found[0] if len(found) == 1 else None


def _named(columns: list[str], tiers: tuple[tuple[str, ...], ...]) -> list[str]:
    matches = ([column for column in columns if normalised(column) in names] for names in tiers)
    return next((found for found in matches if found), [])


def _is_prose(source: Source, column: str) -> bool:
    texts = [cell for cell in source.sample(column) if isinstance(cell, str)]
    wordy = sum(" " in text.strip() or not text.isascii() for text in texts)
    return wordy > len(texts) / 2 and not _is_classes(source, column)


def _is_classes(source: Source, column: str) -> bool:
    cells = source.sample(column)
    if not cells or not all(isinstance(cell, str | int) for cell in cells):
        return False
    return len(set(cells)) <= len(cells) / 2 and max(len(str(cell)) for cell in cells) <= 80


def _missing(source: Source, message: str, key: str, candidates: list[str]) -> SafetrainError:
    fix = ", or ".join(override(key, name) for name in candidates[:6]) or f"add the column, and name it in {key}"
    why = f"its columns are {listed(source.columns, 20)}"
    if not source.columns:
        why = f"no row near its start can be read: the first {next(iter(source.preview.problems.values()), 'is empty')}"
    return refusal("missing-column", message, fix, why)

"""CoNLL: a token a line, with its tags beside it, and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator

from safetrain.data.readers.decoding import TextFile
from safetrain.data.source import Record
from safetrain.findings.text import counted

_TAG = re.compile(r"O|[BIESLU]-\S+")
_UNIVERSAL = ("id", "tokens", "lemmas", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")
# In CoNLL-U, a line for a word that the next lines split, or for one that is only implied.
_EXTRA_NODE = re.compile(r"\d+[-.]\d+")

_Sentence = list[tuple[int, list[str]]]


def is_conll(lines: list[str]) -> bool:
    """For a file whose name says nothing: nearly every line ends in an entity tag."""
    tokens = [fields for sentence in _sentences(lines) for _, fields in sentence]
    tagged = [
        fields[-1] for fields in tokens if len(fields) > 1 and " " not in fields[0] and _TAG.fullmatch(fields[-1])
    ]
    return len(tagged) > 0.9 * len(tokens) and len(set(tagged)) > 1


def read_conll(file: TextFile) -> Iterator[Record]:
    """The columns are tokens, then any others by position, then tags. CoNLL-U's have its own names."""
    names: list[str] = []
    for row, sentence in enumerate(_sentences(file.lines())):
        names = names or _names(sentence[0][1])
        if len(names) == len(_UNIVERSAL):
            sentence = [token for token in sentence if not _EXTRA_NODE.fullmatch(token[1][0])] or sentence
        size = sum(len(fields[0]) for _, fields in sentence)
        odd = next((token for token in sentence if len(token[1]) != len(names)), None)
        if odd:
            yield Record(odd[0], row, {}, size, f"has {counted(len(odd[1]), 'field')}; the first line has {len(names)}")
        else:
            columns = map(list, zip(*(fields for _, fields in sentence), strict=True))
            yield Record(sentence[0][0], row, dict(zip(names, columns, strict=True)), size)


def _names(first: list[str]) -> list[str]:
    if len(first) == len(_UNIVERSAL):
        return list(_UNIVERSAL)
    return ["tokens", *map(str, range(1, len(first) - 1)), "tags"][: len(first)]


def _sentences(lines: Iterable[str]) -> Iterator[_Sentence]:
    sentence: _Sentence = []
    for number, line in enumerate(lines, start=1):
        line = line.rstrip(" \t\r\n")
        fields = line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" "))
        # A lone # is a token too.
        is_comment = not sentence and line.startswith("# ") and not _TAG.fullmatch(fields[-1]) and len(line.split()) > 2
        if line and not is_comment and fields[0] != "-DOCSTART-":
            sentence.append((number, fields))
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence

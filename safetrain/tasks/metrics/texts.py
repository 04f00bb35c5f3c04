"""Scores of generated texts against their references: exact match, ROUGE, BLEU, chrF, and tool calls."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sacrebleu.metrics.bleu import BLEU

from safetrain.config.metrics import Metric
from safetrain.data.readers.json_values import unquoted
from safetrain.library_internals import chrf_counts, chrf_of_counts
from safetrain.scores.statistic import Floats, Statistic, mean, of_sums

TEXT_METRICS = tuple(map(Metric, ("exact_match", "rouge_1", "rouge_2", "rouge_l", "chrf", "ended")))
CALL_METRICS = tuple(map(Metric, ("tool_call_json", "tool_call_name", "tool_call_arguments")))
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each of their characters is a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^ {_UNSPACED}]+")

# A function's name, and its arguments.
Call = tuple[str, Any]


def text_scores(
    rows: Sequence[int], texts: Sequence[str], references: Sequence[str], pattern: str | None
) -> dict[str, Statistic]:
    pairs = list(zip(texts, references, strict=True))
    return {
        "exact_match": mean(rows, [is_exact(text, reference, pattern) for text, reference in pairs]),
        "rouge_1": mean(rows, [rouge_n(*each, 1) for each in pairs]),
        "rouge_2": mean(rows, [rouge_n(*each, 2) for each in pairs]),
        "rouge_l": mean(rows, [rouge_l(*each) for each in pairs]),
        "chrf": of_sums(rows, chrf_counts(texts, references), chrf_of_counts, "percent"),
    }


def answer_in(text: str, pattern: str | None) -> str | None:
    """Returns the last match, or its first group if the pattern has groups. Without a pattern it is the whole text."""
    if pattern is None:
        return text.strip()
    matches = list(re.finditer(pattern, text))
    if not matches:
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


def is_exact(text: str, reference: str, pattern: str | None) -> bool:
    """A reference that the pattern does not match is the bare answer."""
    wanted = answer_in(reference, pattern)
    if wanted is None:
        return reference.strip() in (answer_in(text, pattern), text.strip())
    return answer_in(text, pattern) == wanted


def bleu(rows: Sequence[int], texts: Sequence[str], references: Sequence[str], splitter: str) -> Statistic:
    scorer = BLEU(tokenize=splitter, effective_order=True)
    each = (scorer.sentence_score(text, [reference]) for text, reference in zip(texts, references, strict=True))
    table = [[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in each]

    def of_corpus(sums: Floats) -> float:
        counts = sums.astype(int).tolist()
        return float(BLEU.compute_bleu(counts[:4], counts[4:8], counts[8], counts[9], smooth_method="exp").score)

    return of_sums(rows, table, of_corpus, "percent")


def calls_in(text: str) -> list[Call]:
    """Finds the JSON objects that have a `name`, whatever tags a chat template puts around them."""
    calls = []
    at = text.find("{")
    while at >= 0:
        end = at + 1
        with suppress(ValueError, RecursionError):
            found, after = json.JSONDecoder().raw_decode(text, at)
            if isinstance(found.get("name"), str) and found.keys() & {"arguments", "parameters"}:
                calls.append((found["name"], unquoted(found.get("arguments", found.get("parameters")))))
                end = after
        at = text.find("{", end)
    return calls


def call_scores(rows: Sequence[int], texts: Sequence[str], references: Sequence[str]) -> dict[str, Statistic]:
    """They are over the answers whose reference holds a call, and there are none if no reference does."""
    entries = zip(rows, map(_calls_like, texts, references), map(calls_in, references), strict=True)
    asked = [(row, given, wanted) for row, given, wanted in entries if wanted]
    if not asked:
        return {}
    own = [row for row, _, _ in asked]
    return {
        "tool_call_json": mean(own, [bool(given) for _, given, _ in asked]),
        "tool_call_name": mean(own, [_names(given) == _names(wanted) for _, given, wanted in asked]),
        "tool_call_arguments": mean(own, [given == wanted for _, given, wanted in asked]),
    }


def _calls_like(text: str, reference: str) -> list[Call]:
    """Where the reference has its calls between tags, a server reads only those, and each must be one JSON value."""
    tag = re.search(r"<(\w+)>\s*\{.*</\1>", reference, re.DOTALL)
    if tag is None:
        return calls_in(text)
    parts = re.findall(rf"<{tag[1]}>(.*?)(?:</{tag[1]}>|$)", text, re.DOTALL)
    try:
        for part in parts:
            json.loads(part)
    except (ValueError, RecursionError):
        return []
    return calls_in("".join(parts))


def _names(calls: list[Call]) -> list[str]:
    return [name for name, _ in calls]


def _words(text: str) -> list[str]:
    """They are made of letters, digits and marks, such as the vowel signs of Indic scripts."""
    return _WORD.findall("".join(char if unicodedata.category(char)[0] in "LNM" else " " for char in text.lower()))


def rouge_n(text: str, reference: str, n: int) -> float:
    sides = (_words(text), _words(reference))
    first, second = (Counter(zip(*(words[at:] for at in range(n)), strict=False)) for words in sides)
    return 2 * (first & second).total() / max(first.total() + second.total(), 1)


def rouge_l(text: str, reference: str) -> float:
    """Finds the longest common subsequence with one bit for each word of the reference (Hyyrö, 2004)."""
    words = _words(text)
    wanted = _words(reference)
    places: dict[str, int] = {}
    for at, word in enumerate(wanted):
        places[word] = places.get(word, 0) | 1 << at
    every = (1 << len(wanted)) - 1
    unmatched = every
    for word in words:
        matched = unmatched & places.get(word, 0)
        unmatched = ((unmatched + matched) | (unmatched - matched)) & every
    return 2 * (len(wanted) - unmatched.bit_count()) / max(len(words) + len(wanted), 1)

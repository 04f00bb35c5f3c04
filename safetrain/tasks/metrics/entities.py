"""Entities in a sequence of tags, and F1 over them as the CoNLL shared tasks count it."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from safetrain.scores.statistic import Statistic, ratio

# The type, the first word, and the word after the last.
Entity = tuple[str, int, int]


def entities(tags: Sequence[str]) -> Iterator[Entity]:
    """For IOB, BIO, BIOES and BILOU tags. A tag with no such prefix, like a part of speech, is an entity by itself."""
    kind = None
    start = 0
    for position, tag in enumerate([*tags, "O"]):
        prefix, name = (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in "BIESLU" else ("S", tag)
        if kind is not None and (name != kind or prefix in "BSU"):
            yield kind, start, position
            kind = None
        if kind is None and tag != "O":
            kind = name
            start = position
        if kind is not None and prefix in "ESLU":
            yield kind, start, position + 1
            kind = None


def entity_scores(
    rows: Sequence[int], sentences: Iterable[tuple[Sequence[str], Sequence[str]]]
) -> dict[str, Statistic]:
    """Over pairs of true and predicted tags. An entity counts only if its type and both of its ends are right."""
    counts = []
    for true_tags, predicted_tags in sentences:
        wanted = set(entities(true_tags))
        found = set(entities(predicted_tags))
        same_tags = sum(a == b for a, b in zip(true_tags, predicted_tags, strict=True))
        counts.append((len(wanted & found), len(wanted), len(found), same_tags, len(true_tags)))
    right, true, predicted, right_words, words = np.array(counts).T
    return {
        "f1": ratio(rows, 2 * right, true + predicted),
        "precision": ratio(rows, right, predicted),
        "recall": ratio(rows, right, true),
        "accuracy": ratio(rows, right_words, words),
    }

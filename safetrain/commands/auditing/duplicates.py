"""Pairs of texts that are nearly the same, found by MinHash in time that grows with the number of texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from safetrain.data.rows import Ints

# The least share of their distinct runs of four characters that two texts have in common (Jaccard's index).
LEAST_SIMILARITY = 0.75
# A pair with that similarity agrees in all hashes of some band with a probability of 99.8%.
_BANDS = 16
_HASHES_A_BAND = 4
# Where more texts than this agree in a band, each is compared with its neighbours and with the first.
_NEIGHBOURS = 8
_FEATURES = 1 << 22
_PAIRS_AT_ONCE = 1 << 16


def near_duplicates(texts: Sequence[str]) -> list[tuple[int, int, float]]:
    """Returns the positions of each pair and its similarity. Letter case and white space do not count."""
    from sklearn.feature_extraction.text import HashingVectorizer  # Takes seconds.

    runs = HashingVectorizer(
        analyzer="char", ngram_range=(4, 4), n_features=_FEATURES, binary=True, norm=None, dtype=np.float32
    ).transform(f"  {' '.join(text.split())}  " for text in texts)
    sizes = np.diff(runs.indptr)
    usable = np.flatnonzero(sizes)
    if len(usable) < 2:
        return []
    pairs = usable[np.unique(np.concatenate(list(_candidates(runs[usable]))), axis=0)]
    found: list[tuple[int, int, float]] = []
    for first, second in (part.T for part in np.split(pairs, range(_PAIRS_AT_ONCE, len(pairs), _PAIRS_AT_ONCE))):
        shared = np.asarray(runs[first].multiply(runs[second]).sum(axis=1), np.float64).ravel()
        similarity = shared / (sizes[first] + sizes[second] - shared)
        found += zip(first.tolist(), second.tolist(), similarity.tolist(), strict=True)
    return [each for each in found if each[2] >= LEAST_SIMILARITY]


def _candidates(runs: Any) -> Iterator[Ints]:
    """Yields arrays of pairs, each with the lower position first."""
    random = np.random.default_rng(0)
    features, columns = np.unique(runs.indices, return_inverse=True)
    for _ in range(_BANDS):
        keys = np.zeros(runs.shape[0], np.uint64)
        for _ in range(_HASHES_A_BAND):
            hashes = random.integers(2**64, size=len(features), dtype=np.uint64)
            keys ^= np.minimum.reduceat(hashes[columns], runs.indptr[:-1])
        order = np.argsort(keys, kind="stable")
        ranked = keys[order]
        places = np.arange(len(order))
        firsts = ranked.searchsorted(ranked)
        for partners in (firsts, *(places - gap for gap in range(1, _NEIGHBOURS))):
            is_pair = (firsts <= partners) & (partners < places)
            yield np.stack([order[partners[is_pair]], order[is_pair]], axis=1)

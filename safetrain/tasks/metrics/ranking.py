"""Scores of rankings, as means over the queries."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safetrain.config.metrics import Metric
from safetrain.scores.statistic import Statistic, mean

RANKING = tuple(map(Metric, ("ndcg_at_10", "mrr_at_10", "recall_at_1", "recall_at_10")))
_DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(_DEPTH) + 2)


def ranking_scores(queries: Iterable[tuple[int, NDArray[Any], NDArray[Any]]]) -> dict[str, Statistic]:
    """Takes each query's row, and its scores and gains for its documents. One with no relevant one is left out."""
    each = {row: _of_query(scores, gains) for row, scores, gains in queries if gains.any()}
    table = np.reshape(list(each.values()), (-1, len(RANKING)))
    return {metric.name: mean(list(each), column) for metric, column in zip(RANKING, table.T, strict=True)}


def _of_query(scores: NDArray[Any], gains: NDArray[Any]) -> list[float]:
    """In a tie the relevant document comes last, so that a constant model gains nothing from their order."""
    near = np.flatnonzero(~(scores < np.partition(scores, -_DEPTH)[-_DEPTH])) if len(scores) > _DEPTH else slice(None)
    top = gains[near][np.lexsort((gains[near], -scores[near]))][:_DEPTH]
    ideal = np.sort(gains[gains > 0])[::-1][:_DEPTH]
    ranks = np.flatnonzero(top) + 1
    relevant = np.count_nonzero(gains)
    ndcg = top @ _DISCOUNTS[: len(top)] / (ideal @ _DISCOUNTS[: len(ideal)])
    return [ndcg, 1 / ranks[0] if len(ranks) else 0, bool(top[0]) / relevant, len(ranks) / relevant]

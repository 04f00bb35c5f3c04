"""Whether one score is better than another on the same rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from safetrain.scores.bootstrap import LEVEL, Estimate, Interval, critical_value, standard_error

Verdict = Literal["better", "worse", "unclear"]

ONE_SEED = (
    "the intervals cover the choice of rows, and leave out how much training varies from seed to seed; "
    "a sweep with train.seed=0,1,2 includes that"
)
# A difference this small, relative to the scores, is rounding.
_ROUNDING = 1e-5
# Even if fewer groups all favour one side, chance does that more than once in twenty times.
_FEWEST_GROUPS = 6


@dataclass(frozen=True)
class Difference:
    value: float
    interval: Interval | None
    verdict: Verdict

    def to_dict(self) -> dict[str, Any]:
        return {"difference": self.value, "interval": self.interval and list(self.interval), "verdict": self.verdict}


def difference(
    scores: Sequence[Estimate], others: Sequence[Estimate], lower_is_better: bool, level: float = LEVEL
) -> Difference:
    """The mean of `scores` less that of `others`. Each side has an estimate for each of its seeds.

    The variance is that of the paired resamples, plus that between the seeds of each side that has several.
    """
    sides = (scores, others)
    first, second = (float(np.mean([each.value for each in side])) for side in sides)
    value = first - second
    if not all(each.resamples for side in sides for each in side):
        return Difference(value, None, "unclear")
    groups = scores[0].groups
    paired = np.mean([each.resamples for each in scores], axis=0) - np.mean([each.resamples for each in others], axis=0)
    # Each part is a variance with its degrees of freedom.
    parts = [(standard_error(paired, groups) ** 2, groups - 1)]
    parts += [(_variance_of_mean(side), len(side) - 1) for side in sides if len(side) > 1]
    variance = sum(own for own, _ in parts)
    if not math.isfinite(variance + value):
        return Difference(value, None, "unclear")
    reach = critical_value(_pooled_freedom(parts), level) * math.sqrt(variance) if variance else 0.0
    is_clear = groups >= _FEWEST_GROUPS and abs(value) > max(reach, _ROUNDING * abs(second))
    verdict: Verdict = "better" if (value < 0) == lower_is_better else "worse"
    return Difference(value, (value - reach, value + reach), verdict if is_clear else "unclear")


def _variance_of_mean(side: Sequence[Estimate]) -> float:
    return float(np.var([each.value for each in side], ddof=1)) / len(side)


def _pooled_freedom(parts: Sequence[tuple[float, int]]) -> float:
    """The Welch-Satterthwaite equation."""
    total = sum(variance for variance, _ in parts)
    return 1 / sum((variance / total) ** 2 / freedom for variance, freedom in parts)

"""Resampling whole groups of rows, and the 95% interval that follows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from safetrain.scores.statistic import Floats, Scale, Statistic

# Two runs are compared resample by resample, so this number and the draws are part of the format of scores.json.
RESAMPLES = 400
LEVEL = 0.95
_COUNTS_AT_ONCE = 1 << 21

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A score, and what it is in each resample. `sample` identifies the `groups` groups that it is over."""

    value: float
    scale: Scale
    groups: int
    sample: str
    resamples: Sequence[float]

    @property
    def interval(self) -> Interval | None:
        """It is symmetric on a scale that suits the score, so it holds the score and no impossible value."""
        error = standard_error(np.array(self.resamples), self.groups)
        if not math.isfinite(error + self.value):
            return None
        t = critical_value(self.groups - 1)
        if self.scale in ("share", "percent"):
            top = 100 if self.scale == "percent" else 1
            # Macro F1 is too low where classes have few rows, and its resamples are lower again by about as much.
            unbiased = 2 * self.value - float(np.nanmean(self.resamples))
            low, high = _wilson(min(max(unbiased / top, 0.0), 1.0), error / top, self.groups, t)
            return min(low * top, self.value), max(high * top, self.value)
        if self.scale == "positive" and self.value > 0:
            factor = math.exp(min(t * error / self.value, 100))
            return self.value / factor, self.value * factor
        if self.scale == "correlation" and abs(self.value) < 1:
            middle = math.atanh(self.value)
            reach = t * error / (1 - self.value**2)
            return math.tanh(middle - reach), math.tanh(middle + reach)
        return self.value - t * error, self.value + t * error


def estimate(statistics: Mapping[str, Statistic], group_of: Mapping[int, int]) -> dict[str, Estimate]:
    """`group_of` gives each scored row its group. They are numbered from 0, and the draws depend only on how many."""
    count = max(group_of.values(), default=-1) + 1
    groups = {name: np.array([group_of[row] for row in each.rows], np.int64) for name, each in statistics.items()}
    parts: dict[str, list[float]] = {name: [] for name in statistics}
    widest = max([count, *map(len, groups.values())])
    for counts in _draws(count, max(_COUNTS_AT_ONCE // max(widest, 1), 1)):
        for name, statistic in statistics.items():
            if len(statistic.rows):
                with np.errstate(all="ignore"):
                    parts[name] += statistic.compute(counts[:, groups[name]]).tolist()
    estimates = {}
    for name, each in statistics.items():
        distinct = np.unique(groups[name]).astype("<i8")
        sample = xxhash.xxh3_64_hexdigest(distinct.tobytes() + each.over.encode())
        estimates[name] = Estimate(each.value, each.scale, len(distinct), sample, parts[name])
    return estimates


def standard_error(resamples: Floats, groups: int) -> float:
    """NaN where there is too little to tell it from."""
    known = resamples[np.isfinite(resamples)]
    if groups < 2 or len(known) < RESAMPLES / 2:
        return math.nan
    with np.errstate(over="ignore"):
        return float(known.std(ddof=1) * math.sqrt(groups / (groups - 1)))


def critical_value(degrees_of_freedom: float, level: float = LEVEL) -> float:
    from scipy.special import stdtrit  # It would slow down every command's start.

    return float(stdtrit(degrees_of_freedom, (1 + level) / 2))


def _draws(groups: int, at_once: int) -> Iterator[Floats]:
    """Yields how often each group is drawn. Unlike a Generator's, RandomState's stream is the same in every numpy."""
    random = np.random.RandomState(0)
    for done in range(0, RESAMPLES if groups else 0, at_once):
        draws = (random.randint(groups, size=groups, dtype=np.int64) for _ in range(min(at_once, RESAMPLES - done)))
        yield np.array([np.bincount(each, minlength=groups) for each in draws], np.float64)


def _wilson(share: float, error: float, groups: int, t: float) -> Interval:
    """Wilson's interval, for the number of independent trials that would have this standard error."""
    trials = share * (1 - share) / error**2 if error > 1e-12 and 0 < share < 1 else groups
    pull = t**2 / trials
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(middle - reach, 0.0), min(middle + reach, 1.0)

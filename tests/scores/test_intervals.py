import numpy as np
import pytest
from scipy.stats import binomtest, ttest_rel

from benchmarks import intervals
from safetrain.scores.difference import difference
from safetrain.scores.statistic import mean


def estimate(values, scale="share", groups=None):
    return intervals.estimate_of(mean(range(len(values)), values, scale), groups or range(len(values)))


@pytest.mark.parametrize("right", [0, 150, 196, 200])
def test_an_accuracys_interval_is_wilsons(right):
    expected = binomtest(right, 200).proportion_ci(method="wilson")

    # 400 resamples leave each end uncertain by about 0.003.
    assert estimate(np.arange(200) < right).interval == pytest.approx(tuple(expected), abs=0.007)


def test_copies_of_a_row_do_not_narrow_its_groups_interval():
    values = np.arange(50) < 35

    assert estimate(values.repeat(8), groups=list(np.arange(400) // 8)).interval == pytest.approx(
        estimate(values).interval
    )


def test_one_group_has_no_interval():
    assert estimate([1, 0, 1], groups=[0, 0, 0]).interval is None


def test_a_difference_is_paired():
    rng = np.random.default_rng(0)
    first = rng.normal(size=100)
    second = first + rng.normal(0.05, 0.1, 100)

    found = difference([estimate(second, "any")], [estimate(first, "any")], lower_is_better=True)

    assert found.interval == pytest.approx(tuple(ttest_rel(second, first).confidence_interval()), abs=0.002)
    assert found.verdict == "worse"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["accuracy, 60 groups of 5", "loss over tokens, 50 rows"])
def test_an_interval_covers_the_truth_95_times_in_100(name):
    assert 0.93 <= intervals.coverage(*intervals.COVERAGE[name], repeats=600) <= 0.97


@pytest.mark.slow
def test_equal_models_are_seldom_called_different_even_if_their_seeds_differ():
    assert intervals.called_different(rows=200, size=2, seeds=3, spread=0.3, repeats=150) <= 0.07


def test_a_few_rows_that_all_agree_prove_nothing():
    assert difference([estimate([1] * 5)], [estimate([0] * 5)], lower_is_better=False).verdict == "unclear"

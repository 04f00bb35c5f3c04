"""How often the 95% intervals hold the truth, and how often `compare` calls equal models different, in simulation.

python -m benchmarks.intervals [REPEATS]

Each case draws rows from a known population. The truth is the score of 400,000 such rows.
"""

import sys

import numpy as np

from safetrain.scores.bootstrap import estimate
from safetrain.scores.difference import difference
from safetrain.scores.statistic import correlations, mean, ratio, roc_auc
from safetrain.tasks.metrics.classes import class_scores

POPULATION = 400_000


def accuracy(share):
    return lambda rng, n: (mean(range(n), rng.random(n) < share), range(n))


def grouped_accuracy(rng, n):
    """Groups of five rows, some far harder than others."""
    groups = np.arange(n) // 5
    return mean(range(n), rng.random(n) < rng.beta(2, 0.7, n)[groups]), groups


def macro_f1(classes):
    def draw(rng, n):
        true = rng.integers(classes, size=n)
        predicted = np.where(rng.random(n) < 0.8, true, rng.integers(classes, size=n))
        return class_scores(range(n), true, predicted, classes)["macro_f1"], range(n)

    return draw


def entity_f1(rng, n):
    true = rng.poisson(1, n)
    right = rng.binomial(true, 0.6)
    return ratio(range(n), 2 * right, true + right + rng.poisson(0.3, n)), range(n)


def class_loss(rng, n):
    """That of a calibrated classifier which is right nine times in ten."""
    return mean(range(n), np.logaddexp(0, -rng.normal(3.3, 2.57, n)), "positive"), range(n)


def token_loss(rng, n):
    tokens = rng.integers(5, 200, n)
    return ratio(range(n), tokens * rng.gamma(6, 0.4, n), tokens, "positive"), range(n)


def rmse(rng, n):
    return mean(range(n), rng.normal(size=n) ** 2, "positive").mapped(np.sqrt), range(n)


def correlation(name):
    def draw(rng, n):
        true = rng.normal(size=n)
        return correlations(range(n), true, true + 0.6 * rng.normal(size=n), 0)[name], range(n)

    return draw


def auc(rng, n):
    is_positive = rng.random(n) < 0.8
    return roc_auc(range(n), is_positive, is_positive + rng.normal(size=n)), range(n)


COVERAGE = {
    "accuracy of 0.7, 50 rows": (accuracy(0.7), 50),
    "accuracy of 0.9, 200 rows": (accuracy(0.9), 200),
    "accuracy of 0.98, 500 rows": (accuracy(0.98), 500),
    "accuracy, 60 groups of 5": (grouped_accuracy, 300),
    "macro F1, 6 classes, 300 rows": (macro_f1(6), 300),
    "macro F1, 77 classes, 200 rows": (macro_f1(77), 200),
    "macro F1, 77 classes, 1,000 rows": (macro_f1(77), 1000),
    "entity F1, 200 sentences": (entity_f1, 200),
    "a classifier's loss, 200 rows": (class_loss, 200),
    "loss over tokens, 50 rows": (token_loss, 50),
    "RMSE, 100 rows": (rmse, 100),
    "Pearson, 100 rows": (correlation("pearson"), 100),
    "Spearman, 100 rows": (correlation("spearman"), 100),
    "ROC AUC, 200 rows": (auc, 200),
}
# Rows, rows in a group, seeds on each side, and how far a seed moves a model's skill.
EQUAL_PAIRS = {
    "50 rows": (50, 1, 1, 0.0),
    "200 rows": (200, 1, 1, 0.0),
    "1,000 rows": (1000, 1, 1, 0.0),
    "60 groups of 5": (300, 5, 1, 0.0),
    "1,000 rows, 3 seeds that differ": (1000, 1, 3, 0.15),
}


def estimate_of(statistic, groups):
    return estimate({"score": statistic}, dict(enumerate(groups)))["score"]


def coverage(draw, rows, repeats):
    rng = np.random.default_rng(0)
    truth = draw(rng, POPULATION)[0].value
    intervals = (estimate_of(*draw(rng, rows)).interval for _ in range(repeats))
    return np.mean([low <= truth <= high for low, high in intervals])


def called_different(rows, size, seeds, spread, repeats):
    """Both models find the same rows hard, and each has its own luck with each group and row."""
    rng = np.random.default_rng(0)
    groups = np.arange(rows) // size

    def model(ease):
        margin = ease + spread * rng.normal() + 0.4 * rng.normal(size=rows)[groups] + 0.3 * rng.normal(size=rows)
        return estimate_of(mean(range(rows), margin > 0), groups)

    verdicts = []
    for _ in range(repeats):
        ease = rng.normal(1, 1, rows)[groups]
        first, second = ([model(ease) for _ in range(seeds)] for _ in range(2))
        verdicts.append(difference(first, second, lower_is_better=False).verdict)
    return np.mean(np.array(verdicts) != "unclear")


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    for name, case in COVERAGE.items():
        print(f"| {name} | {coverage(*case, repeats):.1%} |", flush=True)
    for name, pair in EQUAL_PAIRS.items():
        print(f"| equal models, {name} | {called_different(*pair, repeats):.1%} |", flush=True)

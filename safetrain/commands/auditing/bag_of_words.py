"""A second classifier for an audit: logistic regression on TF-IDF, on the same folds.

A fine-tuned model doubts many right labels of hard rows. The two make different mistakes, and agree on wrong labels.
"""

import warnings
from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.special import softmax

from safetrain.data.rows import Ints, Mask
from safetrain.scores.statistic import Floats

# Rows times classes. Beyond it the fit takes minutes, and the fine-tuned model has rows enough to do without.
MOST_CELLS = 2_000_000
_FEATURES = 30_000
_INVERSE_PENALTY = 30
_EXPONENTS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5)
# The share of wrong labels that the choice of exponents allows for.
_NOISE = 0.05
_LEAST_PROBABILITY = 1e-6


def bag_of_words_probabilities(texts: Sequence[str], labels: Ints, folds: Ints, is_train: Mask, classes: int) -> Floats:
    """Each row's come from a classifier that was fitted to the training rows of the other folds."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # Takes seconds.
    from sklearn.linear_model import LogisticRegression

    probabilities = np.zeros((len(texts), classes))
    # Every text has a token, if only an empty one.
    words = TfidfVectorizer(token_pattern=r"\w+|^", sublinear_tf=True, max_features=_FEATURES).fit_transform(texts)
    for fold in np.unique(folds):
        fitted = is_train & (folds != fold)
        if len(np.unique(labels[fitted])) > 1:
            with warnings.catch_warnings(action="ignore"):  # It need not converge to be of use.
                model = LogisticRegression(C=_INVERSE_PENALTY).fit(words[fitted], labels[fitted])
            probabilities[np.ix_(folds == fold, model.classes_)] = model.predict_proba(words[folds == fold])
    return probabilities


def blended(tuned: Floats, words: Floats, labels: Ints) -> tuple[Floats, float]:
    """Multiplies the two, each to the power that predicts the labels best. Also returns the second's share of that.

    Where words say nothing, as in entailment, their power is 0.
    """
    first, second = (np.log(np.nan_to_num(each).clip(min=_LEAST_PROBABILITY)) for each in (tuned, words))

    def probabilities(exponents: tuple[float, float]) -> Floats:
        return np.asarray(softmax(exponents[0] * first + exponents[1] * second, axis=1))

    def fit(exponents: tuple[float, float]) -> float:
        of_labels = probabilities(exponents)[np.arange(len(labels)), labels]
        return float(np.log((1 - _NOISE) * of_labels + _NOISE / first.shape[1]).sum())

    best = max(product(_EXPONENTS[1:], _EXPONENTS), key=fit)
    return probabilities(best), best[1] / sum(best)

"""A score with counts is the score of the rows repeated that often, as another library computes it."""

import numpy as np
import pytest
import sacrebleu
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics

from safetrain.scores.statistic import correlations, roc_auc
from safetrain.tasks.metrics.classes import best_threshold, calibration, class_scores, multilabel_scores
from safetrain.tasks.metrics.texts import bleu, call_scores, is_exact, rouge_l, rouge_n, text_scores

ROWS = range(40)
RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.integers(0, 3, 40)
TRUE, GUESS = RANDOM.integers(0, 25, (2, 40)) // [[1], [2]]
FLAGS = RANDOM.random((40, 4)) < [0.4, 0.4, 0.1, 0]
SCORES = RANDOM.random((40, 4)).round(1)  # With ties.
TEXTS, REFERENCES = np.array([[" ".join(RANDOM.choice(["ab", "cd", "e"], 8)) for _ in ROWS] for _ in range(2)])

CASES = {
    "macro F1": (
        class_scores(ROWS, TRUE, GUESS, 30)["macro_f1"],
        lambda at: metrics.f1_score(TRUE[at], GUESS[at], average="macro"),
    ),
    **{
        f"multilabel {kind} F1": (
            multilabel_scores(ROWS, FLAGS, SCORES)[f"{kind}_f1"],
            lambda at, kind=kind: metrics.f1_score(FLAGS[at], SCORES[at] > 0.5, average=kind, zero_division=0),
        )
        for kind in ("micro", "macro")
    },
    "average precision": (
        multilabel_scores(ROWS, FLAGS, SCORES)["average_precision"],
        lambda at: metrics.average_precision_score(FLAGS[at], SCORES[at], average="micro"),
    ),
    "AUC": (roc_auc(ROWS, FLAGS[:, 0], SCORES[:, 0]), lambda at: metrics.roc_auc_score(FLAGS[at, 0], SCORES[at, 0])),
    "Pearson": (correlations(ROWS, TRUE, GUESS, 0)["pearson"], lambda at: pearsonr(TRUE[at], GUESS[at]).statistic),
    "Spearman": (correlations(ROWS, TRUE, GUESS, 0)["spearman"], lambda at: spearmanr(TRUE[at], GUESS[at]).statistic),
    "BLEU": (
        bleu(ROWS, TEXTS, REFERENCES, "13a"),
        lambda at: sacrebleu.corpus_bleu(list(TEXTS[at]), [list(REFERENCES[at])]).score,
    ),
    "chrF": (
        text_scores(ROWS, list(TEXTS), list(REFERENCES), None)["chrf"],
        lambda at: sacrebleu.corpus_chrf(list(TEXTS[at]), [list(REFERENCES[at])]).score,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_score_and_a_resample_are_those_of_another_library(name):
    statistic, expected = CASES[name]

    assert statistic.value == pytest.approx(expected(np.arange(40)))
    assert statistic.compute(COUNTS[None].astype(float))[0] == pytest.approx(expected(np.repeat(ROWS, COUNTS)))


def test_rouge_counts_words_of_any_script():
    text, reference = "The cat was under the bed.", "the cat was found under a bed"

    assert (rouge_n(text, reference, 1), rouge_n(text, reference, 2)) == pytest.approx((10 / 13, 4 / 11))
    assert (rouge_l(text, reference), rouge_l("a b c d", "d c b a"), rouge_l("", "")) == pytest.approx(
        (10 / 13, 1 / 4, 0)
    )
    assert (rouge_l("Привет, мир", "привет"), rouge_l("我爱你", "我你")) == pytest.approx((2 / 3, 4 / 5))
    assert (rouge_l("किताब", "कुतुब"), rouge_l("किताब है", "किताब")) == pytest.approx((0, 2 / 3))


@pytest.mark.parametrize(
    ("text", "reference", "pattern", "expected"),
    [
        (" yes\n", "yes", None, True),
        ("Yes", "yes", None, False),
        ("3 and 4 make 7", "so 7", r"\d+", True),
        ("7 is 3 and 4", "so 7", r"\d+", False),
        ("####  7", "x #### 7", r"####\s*(\d+)", True),
        ("#### 7", "7", r"####\s*(\d+)", True),
        ("no idea", "7", r"####\s*(\d+)", False),
    ],
)
def test_exact_match_compares_the_patterns_last_match(text, reference, pattern, expected):
    assert is_exact(text, reference, pattern) == expected


def test_a_tool_call_needs_valid_json_then_the_name_then_the_arguments():
    wanted = '{"name": "add", "arguments": {"a": 1, "b": {"name": "x"}}}'
    texts = [
        '[{"name": "add", "parameters": {"b": {"name": "x"}, "a": 1}}]',
        '{"name": "add", "arguments": {"a": 2}}',
        '{"name": "sub", "arguments": {}}',
        '{"name": "add", "arguments": {"a": 1',
        "no call is wanted here",
    ]

    scores = call_scores(range(5), texts, [wanted] * 4 + ["thanks"])

    assert [each.value for each in scores.values()] == [3 / 4, 2 / 4, 1 / 4]


def test_a_call_must_stand_alone_in_the_tags_that_the_reference_has():
    call = '{"name": "add", "arguments": {}}'
    wanted = f"<tool_call>\n{call}\n</tool_call>"
    texts = [
        f"Sure. {wanted}",
        f"<tool_call>{call}",
        call,
        f"<tool_call>{call}}}</tool_call>",
        f"{wanted}<tool_call>{{",
    ]

    valid = [call_scores([0], [text], [wanted])["tool_call_json"].value for text in texts]

    assert valid == [1, 1, 0, 0, 0]


def test_the_threshold_gives_the_best_f1_of_all():
    true, scores = FLAGS[:, 0], SCORES[:, 0]

    chosen = best_threshold(true, scores)

    best = max(metrics.f1_score(true, scores >= cut) for cut in scores if cut > 0)
    assert chosen["f1"] == pytest.approx(best) == pytest.approx(metrics.f1_score(true, scores > chosen["threshold"]))
    assert best_threshold(np.arange(40) < 4, np.where(np.arange(40) < 4, 0.3, 0.1))["threshold"] == 0.5


def test_the_calibration_error_weighs_each_bin_by_its_rows():
    found = calibration(np.array([0.95, 1.0, 0.9, 0.35]), np.array([True, False, True, True]))

    assert found["error"] == pytest.approx((3 * (0.95 - 2 / 3) + 0.65) / 4)

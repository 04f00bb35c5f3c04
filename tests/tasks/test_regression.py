from pathlib import Path

import pytest
from scipy import stats
from sklearn import metrics

from tests.support import jobs, rows


def table(*labels):
    Path("a.csv").write_text("text;score\n" + "".join(f"w{i} w1;{label}\n" for i, label in enumerate(labels)))
    return ["data=a.csv", "task=regression"]


@pytest.mark.parametrize(
    "spelt",
    [("3.5", "-0.25", "1,234.5", "2e1"), ("3,5", "-0,25", "1.234,5", "20"), ("3,5", "\u22120,25", "1 234,5", "20")],
)
def test_decimal_points_and_commas_give_the_same_numbers(prepared, bert, spelt):
    assert prepared(f"model={bert}", *table(*spelt))[1].column("labels").to_pylist() == [[3.5], [-0.25], [1234.5], [20]]


def test_a_comma_that_may_mean_either_is_asked_about(safetrain, prepared, bert):
    command = [f"model={bert}", *table("1,234", "2,500", "7")]

    fix = safetrain(*command).pasted("unreadable-data")

    assert prepared(*command, *fix)[1].column("labels").to_pylist() == [[1.234], [2.5], [7]]


@pytest.mark.parametrize(
    ("label", "code"), [("NaN", "non-finite-data"), ("1e30", "non-finite-data"), ("n/a", "malformed-row")]
)
def test_a_label_that_is_no_finite_number_is_named(safetrain, bert, label, code):
    command = ["prepare", f"model={bert}", *table("1.5", label, *(f"{i}.5" for i in range(12)))]

    outcome = safetrain(*command)

    assert [(example["line"], example["value"]) for example in outcome.refused(code)["examples"]] == [(3, label)]
    assert safetrain(*command, *outcome.pasted(code)).expect(0).report["splits"]["train"]["skipped"] == 1


def test_a_spreadsheets_total_row_is_flagged(safetrain, bert):
    outcome = safetrain("prepare", f"model={bert}", *table(*range(1, 10), 45)).expect(0)

    assert outcome.finding("suspicious-labels")["examples"][0]["line"] == 11


def test_labels_far_apart_are_flagged(safetrain, bert):
    outcome = safetrain("prepare", f"model={bert}", *table(250_000, 310_000, 190_000)).expect(0)

    assert outcome.finding("suspicious-labels")["severity"] == "warning"


def test_scores_are_scipys_on_the_predictions(safetrain, bert, tmp_path):
    path = rows.write_csv(tmp_path / "a.csv", data := jobs.measured(40))
    trained = safetrain(f"model={bert}", f"data={path}", f"data.validation={path}", "train.lr=1e-2", "device=cpu")

    lines = safetrain("predict", f"model={trained.model}", f"data={path}", "device=cpu").predictions

    pair = [row["label"] for row in data], [line["prediction"] for line in lines]
    assert trained.report["metrics"]["validation"] == pytest.approx(
        {
            "loss": metrics.mean_squared_error(*pair),
            "rmse": metrics.root_mean_squared_error(*pair),
            "mae": metrics.mean_absolute_error(*pair),
            "pearson": stats.pearsonr(*pair).statistic,
            "spearman": stats.spearmanr(*pair).statistic,
        },
        rel=1e-4,
    )


def test_a_new_head_starts_at_the_mean_or_says_that_it_cannot(safetrain, bert, llama):
    command = [*table(1990, 2000, 2010), "data.validation_fraction=0", "train.lr=0", "train.max_steps=1"]

    with_bias, without = (safetrain(f"model={model}", *command).expect(0) for model in (bert, llama))

    assert (with_bias.codes, with_bias.weights["classifier.bias"].tolist()) == ([], [2000])
    assert "no bias" in without.finding("suspicious-labels")["message"]

import csv
from pathlib import Path

import pytest
import transformers as hf
from sklearn import metrics

from tests.support import rows

pytestmark = pytest.mark.slow

FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1", " =1", "\uff1d1"]


@pytest.fixture
def trained(safetrain, bert, tmp_path):
    data = [{"Review Text": row["text"], "Verdict": row["label"]} for row in rows.labelled(60, ("=ham", "-1", "eggs"))]
    command = [f"model={bert}", f"data={rows.write_csv(tmp_path / 'a.csv', data)}", "checks.dry_run=false"]
    return safetrain(*command, "train.lr=1e-2", "train.max_steps=8", "eval.every=8").expect(0)


def test_eval_scores_the_predictions_and_leaves_the_training_report_alone(safetrain, trained):
    before, data = trained.report, rows.labelled(30, ("eggs", "-1"), seed=3)
    command = [
        f"model={trained.model}",
        f"data={rows.write_jsonl(Path('b.jsonl'), data)}",
        f"output_dir={trained.folder}",
    ]

    scored = safetrain("eval", *command).expect(0)
    guessed = [line["prediction"] for line in safetrain("predict", *command).expect(0).predictions]

    assert trained.report == before
    scored.folder /= "eval"
    true, scores = [row["label"] for row in data], scored.report["metrics"]["test"]
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(true, guessed))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(true, guessed, average="macro"))
    assert guessed == [
        each["label"]
        for each in hf.pipeline(model=str(trained.model), task="text-classification", device="cpu")(
            [row["text"] for row in data]
        )
    ]


def test_a_bad_row_keeps_its_place_with_a_reason(safetrain, trained):
    Path("b.csv").write_text("id,Review Text\n007,w1 w2\n008,\n009,w1,w2\n\n010,w0\n")

    lines = safetrain("predict", f"model={trained.model}", "data=b.csv", "predict.keep=[id]").expect(0).predictions

    assert [(line["row"], line["line"], line["id"]) for line in lines] == [
        (0, 2, "007"),
        (1, 3, "008"),
        (2, 4, None),
        (3, 6, "010"),
    ]
    assert (
        [line["prediction"] is None for line in lines]
        == ["reason" in line for line in lines]
        == [False, True, True, False]
    )
    assert lines[1]["reason"] == "malformed-row: Review Text is empty"


def test_no_cell_of_a_csv_is_a_formula(safetrain, trained):
    rows.write_jsonl(Path("=b.jsonl"), [{"text": "w0 w1", "=note": text, "score": -0.5} for text in [*FORMULAS, "-1"]])

    safetrain(
        "predict", f"model={trained.model}", "data==b.jsonl", "predict.keep=[=note,score]", "predict.output=out/p.csv"
    ).expect(0)

    with Path("out/p.csv").open(newline="", encoding="utf-8") as stream:
        table = list(csv.DictReader(stream))
    assert [row["'=note"] for row in table] == [*(f"'{text}" for text in FORMULAS), "-1"]
    assert {(row["file"], row["input.score"]) for row in table} == {("'=b.jsonl", "-0.5")}
    assert {row["prediction"] for row in table} <= {"'=ham", "-1", "eggs"}


def test_predictions_never_replace_their_input(safetrain, trained):
    before = Path("a.csv").read_bytes()

    safetrain("predict", f"model={trained.model}", "data=a.csv", "predict.output=./a.csv").expect(2)

    assert Path("a.csv").read_bytes() == before


def test_a_label_that_the_model_never_had_is_refused(safetrain, trained):
    path = rows.write_jsonl(Path("b.jsonl"), rows.labelled(4, ("eggs", "bacon")))

    assert safetrain("eval", f"model={trained.model}", f"data={path}").refused("label-out-of-range")["count"] == 2


def test_a_pair_model_does_not_take_half_a_pair(safetrain, bert):
    data = [{"premise": row["text"], "hypothesis": "w9", "label": row["label"]} for row in rows.labelled(9)]
    trained = safetrain(f"model={bert}", f"data={rows.write_csv(Path('a.csv'), data)}", "train.max_steps=1").expect(0)
    path = rows.write_csv(Path("b.csv"), [{"premise": "w1 w2"}])

    assert (
        "hypothesis"
        in safetrain("predict", f"model={trained.model}", f"data={path}").refused("missing-column")["message"]
    )


def test_a_model_from_elsewhere_predicts_only_if_it_has_a_head(safetrain, bert, bert_classifier, reviews):
    assert (
        safetrain("predict", f"model={bert_classifier}", f"data={reviews}")
        .expect(0)
        .predictions[0]["prediction"]
        .startswith("LABEL_")
    )
    safetrain("eval", f"model={bert}", f"data={reviews}").refused("weights-not-loaded")

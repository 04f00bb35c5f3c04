import numpy as np
import pytest
from sklearn import metrics

from tests.support import jobs, rows

SETS = [["a", "c"], ["b"], [], ["a"], ["c"], ["b", "a"]] * 4
FLAGS = [[float(name in each) for name in "abc"] for each in SETS]


@pytest.mark.parametrize(
    ("write", "cells", "settings"),
    [
        (rows.write_jsonl, lambda names: {"labels": names}, []),
        (rows.write_csv, lambda names: {"labels": names}, []),
        (rows.write_csv, lambda names: {"labels": ", ".join(names)}, []),
        (
            rows.write_csv,
            lambda names: {"labels": "|".join(str("abc".index(n)) for n in names)},
            ["data.labels=[a,b,c]"],
        ),
        (rows.write_jsonl, lambda names: {"labels": [int(n in names) for n in "abc"]}, ["data.labels=[a,b,c]"]),
        (rows.write_csv, lambda names: {n: int(n in names) for n in "abc"}, ["data.label=[a,b,c]"]),
    ],
)
def test_every_spelling_gives_the_same_labels(prepared, bert, tmp_path, write, cells, settings):
    path = write(
        tmp_path / f"a.{write.__name__[6:]}", [{"text": f"w1 w{i}", **cells(each)} for i, each in enumerate(SETS)]
    )

    task, train = prepared(f"model={bert}", f"data={path}", *settings)

    assert (task.name, task.labels, train.column("labels").to_pylist()) == ("multilabel", ["a", "b", "c"], FLAGS)


def test_a_flag_outside_0_and_1_is_refused(safetrain, bert, tmp_path):
    data = [{"text": f"w{i}", "labels": flags} for i, flags in enumerate(FLAGS)]
    data[4]["labels"] = [0, 2, 0]

    finding = safetrain(f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}").refused(
        "task-mismatch"
    )

    assert [example["line"] for example in finding["examples"]] == [5]


def test_two_separators_are_asked_about(safetrain, bert, tmp_path):
    data = [{"text": f"w{i}", "labels": ["x, y;z", "z", "x, y"][i % 3]} for i in range(12)]
    command = ["prepare", f"model={bert}", f"data={rows.write_csv(tmp_path / 'a.csv', data)}", "task=multilabel"]

    assert "data.label_separator=';'" in safetrain(*command).refused("unreadable-data")["fix"]
    assert safetrain(*command, "data.label_separator=;").expect(0).report["labels"] == ["x, y", "z"]


def test_scores_are_scikit_learns_on_the_predictions(safetrain, bert, tmp_path):
    path = rows.write_jsonl(tmp_path / "a.jsonl", data := jobs.multilabel(60))
    trained = safetrain(
        f"model={bert}", f"data={path}", f"data.validation={path}", "train.lr=3e-2", "train.epochs=12", "eval.every=99"
    )

    lines = safetrain("predict", f"model={trained.model}", f"data={path}").predictions

    true = [[name in row["labels"] for name in "abc"] for row in data]
    chosen = [[name in line["prediction"] for name in "abc"] for line in lines]
    scores = np.array([list(line["scores"].values()) for line in lines])
    assert trained.report["metrics"]["validation"] == pytest.approx(
        {
            "loss": metrics.log_loss(np.ravel(true), scores.ravel()),
            "micro_f1": metrics.f1_score(true, chosen, average="micro"),
            "macro_f1": metrics.f1_score(true, chosen, average="macro"),
            "accuracy": metrics.accuracy_score(true, chosen),
            "average_precision": metrics.average_precision_score(true, scores, average="micro"),
        },
        rel=1e-2 if trained.config["device"] == "cuda" else 1e-4,
    )
    assert trained.report["metrics"]["validation"]["micro_f1"] > 0


def test_a_new_head_starts_at_each_classes_share(safetrain, bert, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"text": f"w{i}", "labels": own} for i, own in enumerate(SETS)])

    outcome = safetrain(f"model={bert}", f"data={data}", "data.validation_fraction=0", "train.lr=0").expect(0)

    assert outcome.weights["classifier.bias"].sigmoid().tolist() == pytest.approx([13 / 26, 9 / 26, 9 / 26])

import datasets
import pytest
import transformers as hf
from sklearn.metrics import accuracy_score, f1_score

from tests.support import models, rows


@pytest.fixture
def prepare(safetrain, bert, tmp_path):
    def run(data, *settings):
        return safetrain("prepare", f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}", *settings)

    return run


def with_labels(data, labels, column="label"):
    return [{**row, column: labels[i % len(labels)]} for i, row in enumerate(data)]


def test_the_export_learns_and_a_pipeline_gives_the_reported_scores(safetrain, bert, tmp_path):
    held_out = with_labels(rows.labelled(30, seed=1), ["ham", "spam", "eggs"] * 3 + ["ham", "ham", "ham"])
    outcome = safetrain(
        f"model={bert}",
        f"data={rows.write_csv(tmp_path / 'a.csv', rows.labelled(300))}",
        f"data.test={rows.write_csv(tmp_path / 'b.csv', held_out)}",
        *(
            "model.pretrained=false",
            "model.config.initializer_range=0.2",
            "train.lr=1e-2",
            "train.epochs=16",
            "train.precision=fp32",
        ),
    ).expect(0)

    classify = hf.pipeline("text-classification", str(outcome.folder / "model"))
    predicted, true = (
        [each["label"] for each in classify([r["text"] for r in held_out])],
        [r["label"] for r in held_out],
    )
    metrics = outcome.report["metrics"]
    assert (outcome.codes, outcome.report["labels"]) == ([], ["eggs", "ham", "spam"])
    assert metrics["validation"]["accuracy"] == 1
    assert metrics["test"]["accuracy"] == pytest.approx(accuracy_score(true, predicted)) == 26 / 30
    assert metrics["test"]["macro_f1"] == pytest.approx(f1_score(true, predicted, average="macro"))
    assert [line["split"] for line in outcome.lines("metrics.jsonl") if "split" in line] == ["validation"] * 16 + [
        "test"
    ]
    assert classify("w1 " * 500, truncation=True)[0]["label"] == "spam"


@pytest.mark.parametrize(
    ("labels", "settings", "expected"),
    [
        ([1, 2, 10, -1], [], ["-1", "1", "2", "10"]),
        (["b", "a"], ["data.labels=[b,c,a]"], ["b", "c", "a"]),
        ([0, 1], ["data.labels=[no,yes]"], ["no", "yes"]),
        (["a", "b", "?"], ["data.unlabelled=?"], ["a", "b"]),
    ],
)
def test_labels_in_a_file_are_names(prepare, labels, settings, expected):
    assert prepare(with_labels(rows.labelled(40), labels), *settings).expect(0).report["labels"] == expected


def test_tokenised_ids_that_fill_a_range_size_a_new_head(prepare):
    assert prepare(with_labels(rows.tokenised(99), range(7), "labels")).expect(0).report["labels"] == list("0123456")


@pytest.mark.parametrize(("labels", "old_head"), [([1, 2, 3, 4], False), ([0, 1, 2, 3, 4], True)])
def test_labels_from_1_and_an_old_head_are_refused(safetrain, bert, bert_classifier, tmp_path, labels, old_head):
    data = rows.write_jsonl(tmp_path / "a.jsonl", with_labels(rows.tokenised(100), labels, "labels"))
    command = ["check", f"model={bert_classifier if old_head else bert}", f"data={data}"]

    outcome = safetrain(*command)

    assert ("count from 1" in outcome.refused("label-out-of-range")["why"]) != old_head
    assert outcome.pasted("label-out-of-range") == ["model.config.num_labels=5"]
    safetrain(*command, "model.config.num_labels=5").expect(0)


def test_a_label_outside_the_declared_classes_is_named(prepare):
    example = prepare(rows.labelled(30), "data.labels=[ham,spam]").refused("label-out-of-range")["examples"][0]

    assert (example["line"], example["value"]) == (3, "eggs")


def test_a_narrower_head_than_the_classes_is_not_overridden(prepare):
    assert prepare(rows.labelled(30), "model.config.num_labels=2").pasted("label-out-of-range") == [
        "model.config.num_labels=3"
    ]


@pytest.mark.parametrize("writer", ["save_to_disk", "to_parquet"])
def test_class_label_columns_bring_names_and_minus_1_is_refused(safetrain, bert, writer):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["z", "a"]))
    data = datasets.Dataset.from_list(with_labels(rows.labelled(30), [0, 1, -1]), features)
    getattr(data, writer)("rows")

    outcome = safetrain("prepare", f"model={bert}", "data=rows")

    assert outcome.refused("label-out-of-range")["count"] == 10
    fixed = safetrain("prepare", f"model={bert}", "data=rows", *outcome.pasted("label-out-of-range")).expect(0)
    assert (fixed.report["labels"], fixed.finding("rows-skipped")["count"]) == (["z", "a"], 10)


def test_a_trained_head_keeps_its_order_of_classes(prepared, tmp_path, reviews):
    config = models.bert_config(id2label={0: "spam", 1: "ham", 2: "eggs"})
    models.save(tmp_path / "own", hf.BertForSequenceClassification, config, models.tokenizer())

    assert prepared("model=own", f"data={reviews}")[1].column("labels").to_pylist()[:3] == [1, 0, 2]


@pytest.mark.parametrize(
    ("labels", "code", "severity"),
    [
        (["a"], "suspicious-labels", "error"),
        (["Spam", "spam ", "ham"], "suspicious-labels", "warning"),
        (["\x1b[31mspam\x1b[0m", "spam", "ham"], "suspicious-labels", "warning"),
        (["spam\u200b", "spam", "ham"], "suspicious-labels", "warning"),
        ([f"id{i}" for i in range(90)], "suspicious-labels", "error"),
        ([i / 7 for i in range(30)], "task-mismatch", "error"),
    ],
)
def test_labels_that_look_wrong_are_flagged(prepare, labels, code, severity):
    assert prepare(with_labels(rows.labelled(90), labels), "task=classification").finding(code)["severity"] == severity


@pytest.mark.parametrize(("labels", "severity"), [(["ham", "new"], "warning"), ([0, 1], "error")])
def test_classes_that_are_scored_but_never_trained(prepare, tmp_path, labels, severity):
    validation = rows.write_jsonl(tmp_path / "b.jsonl", with_labels(rows.labelled(9), labels))

    assert (
        prepare(rows.labelled(30), f"data.validation={validation}").finding("suspicious-labels")["severity"] == severity
    )


@pytest.mark.parametrize(
    ("policy", "expected"), [("truncate", [0, 5, 6, 7, 2]), ("truncate_left", [0, 8, 9, 10, 2]), ("skip", [0, 6, 2])]
)
def test_overlong_text_keeps_its_special_tokens(prepared, bert, tmp_path, policy, expected):
    data = rows.write_csv(
        tmp_path / "a.csv", with_labels([{"text": t} for t in ("w0 w1 w2 w3 w4 w5", "w1", "w2")], "ab")
    )

    _, train = prepared(f"model={bert}", f"data={data}", "data.max_length=5", f"data.overlong={policy}")

    assert train.column("input_ids")[0].as_py() == expected


def test_overlong_stop_refuses(prepare):
    outcome = prepare(rows.labelled(30), "data.max_length=8", "data.overlong=stop")

    outcome.refused("sequence-too-long")
    prepare(rows.labelled(30), "data.max_length=8", *outcome.pasted("sequence-too-long")).expect(0)


def test_pairs_and_joined_columns_encode_as_the_tokenizer_does(prepared, bert, tmp_path):
    data = rows.write_csv(tmp_path / "a.csv", with_labels([{"premise": "w1 w2", "hypothesis": "w3"}] * 4, "ab"))
    tokenizer = hf.AutoTokenizer.from_pretrained(bert)

    paired = prepared(f"model={bert}", f"data={data}")[1]
    joined = prepared(f"model={bert}", f"data={data}", "data.text=[1,premise]")[1]

    assert (
        paired.column("token_type_ids")[0].as_py() == tokenizer("w1 w2", "w3")["token_type_ids"] == [0, 0, 0, 0, 1, 1]
    )
    assert joined.column("input_ids")[0].as_py() == tokenizer("w3\nw1 w2")["input_ids"]


class TestColumns:
    def test_unusual_names_are_told_by_their_contents(self, prepare):
        data = [{"nr": i, "Kommentar": row["text"], "Art": row["label"]} for i, row in enumerate(rows.labelled(30))]

        chosen = prepare(data).expect(0).config["data"]

        assert (chosen["text"], chosen["label"]) == ("Kommentar", "Art")

    def test_two_candidates_are_offered_ready_to_paste(self, prepare):
        data = [{"text": row["text"], "shop name": row["label"], "kind": row["label"]} for row in rows.labelled(30)]

        outcome = prepare(data)

        assert outcome.refused("missing-column")["fix"] == "data.label='shop name', or data.label=kind"
        prepare(data, *outcome.pasted("missing-column")).expect(0)

    @pytest.mark.parametrize("name", ["lable", "intent"])
    def test_a_missing_column_gets_the_likeliest_one(self, prepare, name):
        assert prepare(rows.labelled(9), f"data.label={name}").refused("missing-column")["fix"] == "data.label=label"

    def test_an_unclear_label_never_falls_back_on_masked_lm(self, prepare):
        prepare([{"text": f"w1 w{i}", "y": i} for i in range(9)]).refused("missing-column")

    def test_a_setting_of_another_task_is_not_ignored(self, prepare):
        assert "means nothing" in prepare(rows.labelled(9), "task=classification", "data.prefix=a").expect(2).output

    def test_a_model_without_the_head_is_refused(self, prepare):
        assert "question_answering, masked_lm" in prepare(rows.pairs(9), "task=seq2seq").refused("task-mismatch")["fix"]

import numpy as np
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from safetrain.checks.rules.ragged import Ragged
from safetrain.checks.rules.ranges import InTable
from safetrain.models.limits import Bound
from safetrain.tasks.masked_lm import MaskedLM
from tests.support import models, rows
from tests.support.reference import padded

pytestmark = pytest.mark.slow


@pytest.fixture
def check(safetrain, bert, tmp_path):
    def run(data, *settings):
        return safetrain("check", f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}", *settings)

    return run


@given(
    st.lists(st.lists(st.sampled_from([-100, -1, 0, 4, 5, 9]), max_size=4)), st.sampled_from(["labels", "input_ids"])
)
def test_the_range_rule_finds_the_rows_that_a_loop_finds(table, column):
    cells = Ragged(np.array([v for row in table for v in row], np.int64), np.cumsum([0, *map(len, table)]))
    allowed = {0, 4, -100} if column == "labels" else {0, 4}

    violations = [
        InTable(column, Bound(5), below, column, -100 if column == "labels" else None).apply({column: cells})
        for below in (False, True)
    ]

    found = {int(row) for each in violations if each for row in each.indices}
    assert found == {i for i, row in enumerate(table) if set(row) - allowed}


@pytest.mark.parametrize("split", ["validation", "test"])
def test_the_last_row_of_any_split_is_scanned(check, tmp_path, split):
    other = rows.tokenised(5000)
    other[-1]["input_ids"][-1] = 64

    outcome = check(rows.tokenised(20), f"data.{split}={rows.write_jsonl(tmp_path / 'b.jsonl', other)}")

    example = outcome.refused("token-id-out-of-range")["examples"][0]
    assert (example["split"], example["file"], example["line"]) == (split, str(tmp_path / "b.jsonl"), 5000)


def test_all_findings_come_at_once_and_one_fix_clears_them(check):
    data = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows.tokenised(200)]
    data[1]["input_ids"][1] = data[2]["input_ids"][1] = 70
    data[3]["labels"] = 50
    data[4]["attention_mask"] = [1]
    data[5]["input_ids"] = "1 2 3"
    data[6]["attention_mask"] = [0] * len(data[6]["input_ids"])
    data[7]["attention_mask"][0] = -100

    outcome = check(data).expect(3)

    found = sorted((f["examples"][0]["row"], f["code"], f["count"]) for f in outcome.report["findings"])
    assert found == [
        (1, "token-id-out-of-range", 2),
        (3, "label-out-of-range", 1),
        *((n, "malformed-row", 1) for n in (4, 5, 6, 7)),
    ]
    fixed = check(data, *outcome.pasted("malformed-row")).expect(0)
    assert sorted(row["line"] for row in fixed.lines("skipped.jsonl")) == list(range(2, 9))
    assert [sum(split[key] for split in fixed.report["splits"].values()) for key in ("rows", "skipped")] == [193, 7]


def test_skipping_stops_above_the_bad_fraction(check):
    data = rows.tokenised(100)
    for row in data[:30]:
        row["input_ids"][1] = 70

    assert "checks.bad_rows" not in check(data).output
    outcome = check(data, "checks.bad_rows=skip")
    assert "30 of 100 rows" in outcome.refused("too-many-bad-rows")["message"]
    check(data, "checks.bad_rows=skip", *outcome.pasted("too-many-bad-rows")).expect(0)


def test_skipping_stops_when_a_class_vanishes(check):
    outcome = check([*rows.labelled(300), {"text": "", "label": "rare"}], "checks.bad_rows=skip")

    assert "rare" in outcome.refused("too-many-bad-rows")["message"]


def test_any_other_integer_input_is_checked_against_its_table(check):
    data = [{**row, "position_ids": list(range(len(row["input_ids"])))} for row in rows.tokenised(200)]
    data[9]["position_ids"][-1] = 32

    outcome = check(data)

    finding = outcome.refused("index-out-of-range")
    assert (finding["examples"][0]["column"], finding["why"]) == (
        "position_ids",
        "embeddings.position_embeddings has 32 rows",
    )
    check(data, *outcome.pasted("index-out-of-range")).expect(0)


def test_a_bert_tokenizers_second_segment_is_refused_by_roberta(check, bert, roberta):
    data = [{**row, "text_pair": "w8 w9"} for row in rows.labelled(30)]
    settings = [f"model={roberta}", f"model.tokenizer={bert}"]

    assert "model.config" not in check(data, *settings).refused("token-type-out-of-range")["fix"]
    outcome = check(data, *settings, "model.pretrained=false")
    assert outcome.pasted("token-type-out-of-range") == ["model.config.type_vocab_size=2"]
    check(data, *settings, "model.pretrained=false", "model.config.type_vocab_size=2").expect(0)


def test_padding_counts_only_where_the_model_counts_it(check, roberta):
    data = [
        {"input_ids": [0, 9, 2] + [1] * 37, "attention_mask": [1] * 3 + [0] * 37, "labels": i % 2} for i in range(8)
    ]
    hf.AutoModelForSequenceClassification.from_pretrained(roberta)(**padded(data))

    assert check(data, f"model={roberta}").expect(0).codes == []
    assert check(data).refused("sequence-too-long")["count"] == 8


def test_tokenised_rows_are_not_cut_to_a_budget(check):
    outcome = check(rows.tokenised(40), "data.max_length=8")

    outcome.refused("sequence-too-long")
    assert outcome.pasted("sequence-too-long") == ["data.max_length=14"]
    check(rows.tokenised(40), "data.max_length=14").expect(0)


def test_added_tokens_are_an_error_only_where_a_row_uses_them(check):
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["covid"])
    tokenizer.save_pretrained("own")
    data = rows.labelled(60)
    assert check(data, "model.tokenizer=own").expect(0).finding("tokenizer-larger-than-model")["severity"] == "warning"
    data[40]["text"] += " covid"

    outcome = check(data, "model.tokenizer=own")

    assert outcome.refused("tokenizer-larger-than-model")["examples"][0]["line"] == 41
    assert check(data, "model.tokenizer=own", *outcome.pasted("tokenizer-larger-than-model")).expect(0).codes == []


def test_a_misspelt_mask_is_a_warning_and_an_id_column_is_not(check):
    data = [{**row, "id": 1, "text": "a", "atention_mask": [1] * len(row["input_ids"])} for row in rows.tokenised(20)]

    assert "attention_mask" in check(data).expect(0).finding("unused-column")["fix"]
    check(data, "checks.fail_on=warning").refused("unused-column")
    allowed = check(data, "checks.fail_on=warning", "checks.allow=[unused-column]").expect(0)
    assert allowed.finding("unused-column")["severity"] == "note"


def test_an_input_that_appears_late_in_the_file_is_not_dropped(check):
    data = rows.tokenised(4200)
    data[4150]["attention_mask"] = [1] * len(data[4150]["input_ids"])

    assert check(data).refused("malformed-row")["examples"][0]["line"] == 4151


def test_a_mask_that_only_the_collator_reads_is_scanned_too(check):
    data = [{"input_ids": [0, 9, 2], "special_tokens_mask": [1, 0, 1][: 3 - (i == 7)]} for i in range(9)]

    assert check(data).refused("malformed-row")["examples"][0]["line"] == 8


def test_labels_that_are_all_ignored_are_refused(check):
    check([{"input_ids": [0, 9, 2], "labels": [-100] * 3}] * 9).refused("no-target-tokens")


def test_the_collator_checks_ids_that_no_row_held(check, monkeypatch):
    original = MaskedLM.example

    def faulty(task, data, index, seed):
        row = original(task, data, index, seed)
        row["input_ids"][0] = 64 if index == 5 else 0
        return row

    monkeypatch.setattr(MaskedLM, "example", faulty)

    finding = check(rows.labelled(20), "task=masked_lm", "data.validation_fraction=0").refused("token-id-out-of-range")

    assert finding["message"].startswith("once batched, 1 row has a token id")
    assert finding["examples"][0]["line"] == 6

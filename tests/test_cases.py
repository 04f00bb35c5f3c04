"""The reports that define the product: plain transformers crashes, safetrain names the row, and its fix trains."""

import random

import datasets
import pytest
import transformers as hf

from tests.support import models, rows
from tests.support.models import VOCAB
from tests.support.reference import padded

pytestmark = pytest.mark.slow

BAD = 137
OVERRUN = (IndexError, RuntimeError)
OVERRUN_TEXT = "out of range|out of bounds|expanded size|must match the size"


def assert_plain_fails_on_bad_row(model, data):
    model(**padded(data[:8])).loss.backward()
    with pytest.raises(OVERRUN, match=OVERRUN_TEXT):
        model(**padded(data[BAD - 3 : BAD + 3]))


def assert_names(finding, outcome, column, value, limit, line=None):
    example = finding["examples"][0]
    assert (finding["count"], example["row"], example["line"]) == (1, BAD, line)
    assert (example["column"], example["value"]) == (column, str(value))
    assert (f":{line} " if line else f" row {BAD} ") in outcome.output
    assert str(value) in example["detail"]
    assert example["detail"] in outcome.output
    assert limit in example["detail"]


def assert_fix_trains(safetrain, command, outcome, code):
    fixed = safetrain(*command, *outcome.pasted(code)).expect(0)
    assert fixed.report["status"] == "finished"
    assert fixed.steps
    return fixed


@pytest.mark.parametrize(
    ("code", "cells", "column", "value", "limit"),
    [
        ("token-id-out-of-range", {"input_ids": [0, 9, VOCAB + 7, 2]}, "input_ids", VOCAB + 7, f"has {VOCAB} ids"),
        ("token-id-out-of-range", {"input_ids": [0, -100, 2]}, "input_ids", -100, f"has {VOCAB} ids"),
        ("label-out-of-range", {"labels": 2}, "labels", 2, "from 0 to 1"),
        ("label-out-of-range", {"labels": 90}, "labels", 90, "from 0 to 1"),
        ("label-out-of-range", {"labels": -1}, "labels", -1, "from 0 to 1"),
        ("sequence-too-long", {"input_ids": [0, *[9] * 31, 2]}, "input_ids", 33, "the limit is 32"),
    ],
)
def test_a_frozen_roberta_on_saved_rows(safetrain, roberta, tmp_path, code, cells, column, value, limit):
    data = rows.tokenised(300)
    data[BAD] |= cells
    datasets.Dataset.from_list(data).save_to_disk(tmp_path / "rows")
    assert_plain_fails_on_bad_row(hf.AutoModelForSequenceClassification.from_pretrained(roberta), data)

    command = [f"model={roberta}", "data=rows", "adapter=head", "train.epochs=1"]
    outcome = safetrain(*command)

    assert_names(outcome.refused(code), outcome, column, value, limit)
    assert_fix_trains(safetrain, command, outcome, code)


def test_a_own_tokenizer_with_added_tokens(safetrain, roberta, tmp_path):
    own = models.tokenizer()
    own.add_tokens(["covid"])
    own.save_pretrained(tmp_path / "own")
    data = rows.tokenised(300)
    data[BAD]["input_ids"] = own("w7 covid")["input_ids"]
    datasets.Dataset.from_list(data).save_to_disk(tmp_path / "rows")
    assert_plain_fails_on_bad_row(hf.AutoModelForSequenceClassification.from_pretrained(roberta), data)

    command = [f"model={roberta}", "model.tokenizer=own", "data=rows", "train.epochs=1"]
    outcome = safetrain(*command)

    assert_names(outcome.refused("tokenizer-larger-than-model"), outcome, "input_ids", VOCAB, f"has {VOCAB} ids")
    assert outcome.pasted("tokenizer-larger-than-model") == ["model.resize_embeddings=true"]
    fixed = assert_fix_trains(safetrain, command, outcome, "tokenizer-larger-than-model")
    assert fixed.report["splits"]["train"]["skipped"] == 0
    assert hf.pipeline("text-classification", str(fixed.folder / "model"))("covid")[0]["label"] in ("0", "1")


class TestBMarianTranslation:
    LANGUAGES = ("data.source_lang=en", "data.target_lang=es")

    def write(self, tmp_path, long_side):
        data = [{"en": row["source"], "es": row["target"]} for row in rows.pairs(200)]
        data[BAD][long_side] = "w9 " * 699
        rows.write_jsonl(tmp_path / "train.jsonl", [{"translation": row} for row in data])
        return data

    @pytest.fixture
    def command(self, marian):
        settings = ["data.validation_fraction=0", "train.epochs=1"]
        return [f"model={marian}", "data=train.jsonl", *self.LANGUAGES, *settings]

    @pytest.mark.parametrize(("side", "key"), [("en", "data.max_length"), ("es", "data.max_target_length")])
    def test_a_budget_of_1024_is_refused(self, safetrain, marian, command, tmp_path, side, key):
        data = self.write(tmp_path, side)
        encode = hf.AutoTokenizer.from_pretrained(marian)
        encoded = [encode(row["en"], text_target=row["es"], truncation=True, max_length=1024) for row in data]
        assert_plain_fails_on_bad_row(hf.AutoModelForSeq2SeqLM.from_pretrained(marian), encoded)

        outcome = safetrain(*command, f"{key}=1024")

        message = outcome.refused("sequence-too-long")["message"]
        assert message == f"{key} is 1024, and this model has positions for 512 tokens"
        assert outcome.pasted("sequence-too-long") == [f"{key}=512"]
        assert_fix_trains(safetrain, [*command, f"{key}=1024"], outcome, "sequence-too-long")

    @pytest.mark.parametrize("side", ["en", "es"])
    def test_raw_text_is_cut_with_a_warning(self, safetrain, command, tmp_path, side):
        self.write(tmp_path, side)

        outcome = safetrain(*command).expect(0)

        finding = outcome.finding("rows-truncated")
        assert finding["severity"] == "warning"
        assert_names(finding, outcome, f"translation.{side}", 700, "the budget is 512", line=BAD + 1)
        assert outcome.report["splits"]["train"] == {"rows": 200, "skipped": 0}

    @pytest.mark.parametrize("column", ["input_ids", "labels"])
    def test_tokenised_rows_are_refused(self, safetrain, marian, tmp_path, column):
        rng = random.Random(0)
        data = [{"input_ids": rows.token_ids(rng), "labels": rows.token_ids(rng)} for _ in range(200)]
        data[BAD][column] = rows.token_ids(rng, 513)
        rows.write_jsonl(tmp_path / "train.jsonl", data)
        assert_plain_fails_on_bad_row(hf.AutoModelForSeq2SeqLM.from_pretrained(marian), data)

        command = [f"model={marian}", "data=train.jsonl", "train.epochs=1"]
        outcome = safetrain(*command)

        assert_names(outcome.refused("sequence-too-long"), outcome, column, 513, "the limit is 512", line=BAD + 1)
        assert_fix_trains(safetrain, command, outcome, "sequence-too-long")

    def test_four_ranks_refuse_and_one_rank_prints(self, on_ranks, command, tmp_path):
        self.write(tmp_path, "en")

        outcome = on_ranks(*command, "data.max_length=1024", "device=cpu", ranks=4)

        outcome.refused("sequence-too-long")
        assert outcome.output.count("error[") == 1


@pytest.mark.parametrize("long_rows", [[BAD], range(200)])
def test_c_longformer_from_scratch_on_bytes(safetrain, tmp_path, long_rows):
    models.longformer_config().save_pretrained(tmp_path / "longformer")
    rng = random.Random(0)
    data = [{"input_ids": rng.choices(range(256), k=1024 if i in long_rows else 64)} for i in range(200)]
    rows.write_jsonl(tmp_path / "train.jsonl", data)
    plain = hf.LongformerForMaskedLM(models.longformer_config())
    plain(**padded([{"input_ids": data[BAD]["input_ids"][:768]}]))
    with pytest.raises(IndexError):
        plain(**padded([{"input_ids": data[BAD]["input_ids"][:769]}]))

    command = ["model=longformer", "model.pretrained=false", "data=train.jsonl", "data.mask_token_id=258"]
    command += ["train.max_steps=2", "train.batch_size=4", "eval.max_rows=4"]
    outcome = safetrain(*command)

    finding = outcome.refused("sequence-too-long")
    assert (finding["count"], outcome.report["limits"]["max_length"]) == (len(long_rows), 768)
    assert f"train.jsonl:{long_rows[0] + 1}   input_ids has 1024 tokens; the limit is 768" in outcome.output
    assert finding["why"] == (
        "embeddings.position_embeddings has 1026 rows, and this model numbers positions from pad_token_id + 1 = 258"
    )
    assert outcome.pasted("sequence-too-long") == ["model.config.max_position_embeddings=1282"]
    assert_fix_trains(safetrain, command, outcome, "sequence-too-long")


@pytest.mark.parametrize(
    ("code", "column", "value", "table", "limit"),
    [
        ("token-id-out-of-range", "input_ids", VOCAB, "word_embeddings", f"has {VOCAB} ids"),
        ("sequence-too-long", "input_ids", 40, "position_embeddings", "the limit is 32"),
        ("token-type-out-of-range", "token_type_ids", 2, "token_type_embeddings", "has 2 ids"),
        ("label-out-of-range", "labels", VOCAB + 1, "cls.predictions.decoder", f"has {VOCAB} ids"),
    ],
)
def test_d_continued_bert_pretraining(safetrain, bert, tmp_path, code, column, value, table, limit):
    data = rows.masked(300)
    if code == "sequence-too-long":
        data[BAD] = {"input_ids": [9] * value, "labels": [9] * value}
    for i, row in enumerate(data):
        length = len(row["input_ids"])
        row |= {"token_type_ids": [int(at >= length // 2) for at in range(length)], "next_sentence_label": i % 2}
    if code != "sequence-too-long":
        data[BAD][column][2] = value
    rows.write_jsonl(tmp_path / "train.jsonl", data)
    assert_plain_fails_on_bad_row(hf.BertForPreTraining.from_pretrained(bert), data)

    command = [f"model={bert}", "data=train.jsonl", "train.epochs=1"]
    outcome = safetrain(*command)

    finding = outcome.refused(code)
    assert_names(finding, outcome, column, value, limit, line=BAD + 1)
    assert table in finding["why"]
    assert "next_sentence_label" in outcome.finding("unused-column")["message"]
    assert_fix_trains(safetrain, command, outcome, code)

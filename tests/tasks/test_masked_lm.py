import math
import random

import numpy as np
import pytest
import transformers as hf

from tests.support import models, rows


@pytest.fixture
def corpus(tmp_path):
    rng = random.Random(0)
    (tmp_path / "corpus.txt").write_text("".join(rows.sentence(rng, 50) + "\n\n" for _ in range(600)))
    return tmp_path / "corpus.txt"


def test_blocks_hold_every_token_once_and_know_their_line(prepared, bert, corpus):
    _, train = prepared(f"model={bert}", f"data={corpus}")

    blocks = train.column("input_ids").to_pylist()
    lines = [[models.WORDS.index(word) + 5 for word in line.split()] for line in corpus.read_text().splitlines()]
    assert [token for block in blocks for token in block[1:-1]] == [token for line in lines for token in line]
    assert {(len(block), block[0], block[-1]) for block in blocks[:-1]} == {(32, models.START, models.END)}
    line_of_token = [number for number, line in enumerate(lines, start=1) for _ in line]
    assert train.column("line").to_pylist() == line_of_token[::30]


def test_block_size_0_keeps_a_line_a_row(prepared, bert, corpus):
    assert len(prepared(f"model={bert}", f"data={corpus}", "data.block_size=0")[1]) == 600


def test_masking_follows_berts_recipe_and_depends_on_step_and_row_alone(prepared, bert, corpus):
    task, train = prepared(f"model={bert}", f"data={corpus}")
    everything = np.arange(len(train) - 1)

    inputs = task.collate(train, everything, (0, 1)).inputs

    chosen = inputs["labels"] != -100
    assert not chosen[:, [0, -1]].any()
    assert chosen[:, 1:-1].float().mean() == pytest.approx(0.15, abs=0.01)
    assert (inputs["input_ids"][chosen] == models.MASK).float().mean() == pytest.approx(0.8, abs=0.03)
    assert inputs["labels"].where(chosen, inputs["input_ids"]).tolist() == train.column("input_ids").to_pylist()[:-1]
    assert task.collate(train, everything[7:8], (0, 1)).inputs["labels"].equal(inputs["labels"][7:8])
    assert not task.collate(train, everything, (0, 2)).inputs["labels"].equal(inputs["labels"])


def test_plain_text_trains_to_a_fill_mask_model(safetrain, bert, corpus):
    outcome = safetrain(f"model={bert}", f"data={corpus}", "train.max_steps=3").expect(0)

    metrics = outcome.report["metrics"]["validation"]
    assert (outcome.report["task"], outcome.codes) == ("masked_lm", [])
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"])) == pytest.approx(models.VOCAB, rel=0.1)
    assert len(hf.pipeline("fill-mask", str(outcome.folder / "model"))("w1 <mask>")) == 5


def test_a_block_beyond_the_positions_is_refused(safetrain, bert, corpus):
    outcome = safetrain("prepare", f"model={bert}", f"data={corpus}", "data.block_size=64")

    assert outcome.pasted("sequence-too-long") == ["data.block_size=32"]


@pytest.mark.parametrize(("setting", "code"), [("null", "special-token-mismatch"), (64, "token-id-out-of-range")])
def test_rows_without_a_tokenizer_need_a_mask_id_in_the_table(safetrain, bert, tmp_path, setting, code):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [0, 9, 2]}])

    outcome = safetrain(f"model={bert}", "model.tokenizer=none", f"data={data}", f"data.mask_token_id={setting}")

    assert "data.mask_token_id" in outcome.refused(code)["fix"]

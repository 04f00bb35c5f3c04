"""Tokenised rows that would train the wrong thing, and a user's own classes, through the command."""

import random
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import safetrain as package
from tests.support import models, rows
from tests.support.models import PAD, START

pytestmark = pytest.mark.slow

BAD = 7


def causal(change):
    rng = random.Random(0)
    data = [
        dict.fromkeys(("input_ids", "labels"), [START, *rng.choices(range(70, 96), k=3 + i % 5), models.END])
        for i in range(40)
    ]
    return rows.write_jsonl(Path("a.jsonl"), [change(row["input_ids"], at) or row for at, row in enumerate(data)])


@pytest.mark.parametrize(
    ("code", "severity", "make"),
    [
        ("labels-shifted", "error", lambda ids: {"input_ids": ids[:-1], "labels": ids[1:]}),
        ("padding-in-loss", "error", lambda ids: dict.fromkeys(("input_ids", "labels"), ids + [PAD] * 3)),
        ("no-target-tokens", "error", lambda ids: {"input_ids": ids, "labels": [-100] * len(ids)}),
        ("padding-changes-output", "error", lambda ids: {"input_ids": [PAD] * 3 + ids, "labels": [-100] * 3 + ids}),
        ("duplicate-bos", "warning", lambda ids: dict.fromkeys(("input_ids", "labels"), [START, *ids])),
    ],
)
def test_a_row_that_teaches_the_wrong_thing_is_named(safetrain, llama, code, severity, make):
    command = [
        "prepare",
        f"model={llama}",
        f"data={causal(lambda ids, at: at == BAD and make(ids))}",
        "data.validation_fraction=0",
    ]

    outcome = safetrain(*command)

    assert outcome.codes == [code]
    assert (outcome.finding(code)["severity"], outcome.finding(code)["examples"][0]["line"]) == (severity, BAD + 1)
    if severity == "error":
        assert safetrain(*command, *outcome.pasted(code)).expect(0).report["splits"]["train"] == {
            "rows": 39,
            "skipped": 1,
        }


def test_a_waived_row_is_trained_on(safetrain, llama):
    data = causal(lambda ids, at: {"input_ids": ids[:-1], "labels": ids[1:]})

    outcome = safetrain("prepare", f"model={llama}", f"data={data}", "checks.allow=[labels-shifted]").expect(0)

    assert (outcome.finding("labels-shifted")["severity"], outcome.report["splits"]["train"]["skipped"]) == ("note", 0)


def test_rows_that_never_end_are_flagged(safetrain, llama):
    data = causal(lambda ids, at: dict.fromkeys(("input_ids", "labels"), ids[:-1]))

    assert safetrain("prepare", f"model={llama}", f"data={data}").expect(0).codes == ["eos-never-trained"]


@pytest.mark.parametrize(("maker", "codes"), [(models.letters, []), (models.tokenizer, ["tokenizer-mismatch"])])
def test_stale_ids_are_told_from_their_text(safetrain, char_bert, maker, codes):
    tokenizer = maker()
    data = [
        {**row, "input_ids": tokenizer(row["text"])["input_ids"], "label": at % 2}
        for at, row in enumerate(rows.labelled(30))
    ]

    assert safetrain("prepare", f"model={char_bert}", f"data={rows.write_jsonl(Path('a.jsonl'), data)}").codes == codes


@pytest.mark.parametrize(("shared", "severity"), [(0, None), (2, "note"), (30, "warning")])
def test_rows_in_two_splits_are_counted(safetrain, bert, reviews, shared, severity):
    scored = rows.write_csv(Path("dev.csv"), rows.labelled(50, seed=1) + rows.labelled(shared))

    findings = safetrain("prepare", f"model={bert}", f"data={reviews}", f"data.validation={scored}").report["findings"]

    assert [(each["severity"], each["count"], each["examples"][0]["line"]) for each in findings] == [
        (severity, shared, 52)
    ] * bool(shared)


OWN_CODE = """
import torch, transformers as hf

class Doubled(hf.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, labels=None, boost=None):
        logits = super().forward(input_ids, attention_mask).logits * 2 * next(self.parameters()).new_ones(())
        loss = None if labels is None else torch.nn.functional.cross_entropy(logits, labels)
        return hf.modeling_outputs.SequenceClassifierOutput(loss=loss, logits=logits)

def spoil(rows, tokenizer, word):
    batch = tokenizer.pad(rows, return_tensors="pt")
    batch["input_ids"][batch["input_ids"] == word] = 999
    return batch
"""


@pytest.fixture
def own_code(monkeypatch):
    Path("mine.py").write_text(OWN_CODE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)


def test_a_model_class_of_ones_own_is_trained_and_scored(safetrain, bert, reviews, own_code):
    trained = safetrain(f"model={bert}", "model._target_=mine.Doubled", f"data={reviews}", "train.lr=1e-2").expect(0)
    command = ["predict", f"model={trained.model}", f"data={reviews}"]

    predicted = safetrain(*command, *safetrain(*command).expect(2).pasted("invalid-config")).expect(0)

    stock = hf.AutoModelForSequenceClassification.from_pretrained(trained.model)
    logits = stock(**models.tokenizer()(rows.labelled(1)[0]["text"], return_tensors="pt")).logits
    assert predicted.predictions[0]["score"] == pytest.approx((2 * logits).softmax(-1).max().item(), abs=1e-5)
    assert trained.config["model"]["_target_"] == "mine.Doubled"


def test_a_fault_of_ones_own_collator_is_found_with_its_line(safetrain, bert, own_code):
    data = [{"text": "w9" if at == BAD else f"w{at + 10}", "label": "ab"[at % 2]} for at in range(40)]
    command = [f"model={bert}", f"data={rows.write_csv(Path('a.csv'), data)}", "collator._target_=mine.spoil"]

    [example] = safetrain(*command, "collator.word=14").refused("token-id-out-of-range")["examples"]

    assert (example["line"], example["value"]) == (BAD + 2, "999")
    assert "cannot be imported" in safetrain(*command, "collator._target_=mine.nothing").expect(2).output


def test_a_random_collator_of_ones_own_gives_the_same_step_under_any_budget(safetrain, roberta, reviews):
    command = [
        f"model={roberta}",
        f"data={reviews}",
        "task=masked_lm",
        "train.optimizer=sgd",
        "train.lr=0.1",
        "train.epochs=1",
    ]
    command += ["collator._target_=transformers.DataCollatorForLanguageModeling", "collator.mlm_probability=0.4"]

    whole, cut = safetrain(*command).expect(0), safetrain(*command, "train.micro_batch_tokens=50").expect(0)

    torch.testing.assert_close(cut.weights, whole.weights, atol=1e-6, rtol=0)


def test_causal_labels_that_are_another_text_are_a_warning():
    model = hf.GPT2LMHeadModel(models.gpt2_config())
    data = [{"input_ids": [5, 6, 7, 8, 9, models.END], "labels": [11, 12, 13, 14, 15, models.END]}] * 4

    [finding] = package.check(model, data).findings

    assert (finding.code, finding.severity, finding.count) == ("labels-shifted", "warning", 4)


def test_a_collator_that_joins_rows_is_refused_and_the_run_works_without_it(safetrain, llama):
    command = ["check", f"model={llama}", f"data={rows.write_jsonl(Path('a.jsonl'), rows.pairs(12))}"]

    refused = safetrain(*command, "collator._target_=transformers.DataCollatorWithFlattening").expect(3)

    assert "rows into one sequence" in refused.output
    safetrain(*command).expect(0)

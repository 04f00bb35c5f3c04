"""`data.weight` and `train.label_smoothing` give the step that plain torch does."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from tests.support import jobs, models, rows
from tests.support.reference import padded

ONE_STEP = ["data.validation_fraction=0", "train.max_steps=1", "train.optimizer=sgd", "train.lr=0.1", "device=cpu"]
ONE_STEP += ["train.max_grad_norm=0", "train.micro_batch_tokens=40", "checks.dry_run=false"]
CASES = {
    "classification": ("bert_classifier", hf.AutoModelForSequenceClassification, rows.tokenised(12)),
    "masked_lm": ("roberta", hf.AutoModelForMaskedLM, rows.masked(12)),
    "causal_lm": (
        "llama",
        hf.AutoModelForCausalLM,
        [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows.tokenised(12)],
    ),
}


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        *((task, "") for task in CASES),
        ("causal_lm", "train.fast_paths=false"),
        *(pytest.param("causal_lm", f"strategy={name}", marks=pytest.mark.slow) for name in ("ddp", "fsdp", "zero3")),
    ],
)
def test_weights_and_smoothing_give_torchs_loss(safetrain, on_ranks, request, task, layout):
    fixture, auto_class, data = CASES[task]
    folder = request.getfixturevalue(fixture)
    weights = torch.tensor([nth % 4 / 2 for nth in range(len(data))])
    path = rows.write_jsonl(Path("a.jsonl"), [row | {"w": w} for row, w in zip(data, weights.tolist(), strict=True)])
    model = auto_class.from_pretrained(folder)
    batch = padded(data)
    labels = batch.pop("labels").view(len(data), -1)
    logits = model(**batch).logits.view(*labels.shape, -1)
    if task == "causal_lm":
        logits, labels = logits[:, :-1], labels[:, 1:]
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none", label_smoothing=0.2)
    loss = (losses.sum(1) * weights).sum() / ((labels >= 0).sum(1) * weights).sum()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    command = [f"model={folder}", f"data={path}", f"task={task}", "data.weight=w", "train.label_smoothing=0.2"]
    command += ["checks.allow=[eos-never-trained,tokenizer-mismatch]", *ONE_STEP, *layout.split()]

    outcome = (on_ranks if "strategy" in layout else safetrain)(*command).expect(0)

    assert outcome.steps[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert "fast-path-off" not in outcome.codes
    torch.testing.assert_close(
        auto_class.from_pretrained(outcome.model).state_dict(), model.state_dict(), atol=1e-6, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multilabel", "regression", "token_classification", "question_answering", "seq2seq"])
def test_a_weight_of_two_is_the_row_twice(safetrain, request, task):
    data = jobs.JOBS[task].make(12)
    command = [f"model={request.getfixturevalue(jobs.JOBS[task].fixture)}", f"task={task}", *ONE_STEP]
    # A new head starts at the labels' mean, so the first file has the doubled rows too, at weight zero.
    once = [row | {"w": 1 + (nth < 4)} for nth, row in enumerate(data)] + [row | {"w": 0} for row in data[:4]]

    weighted = safetrain(*command, f"data={rows.write_jsonl(Path('a.jsonl'), once)}", "data.weight=w").expect(0)

    twice = safetrain(*command, f"data={rows.write_jsonl(Path('b.jsonl'), data + data[:4])}").expect(0)
    torch.testing.assert_close(weighted.weights, twice.weights, atol=2e-6, rtol=0)


@pytest.mark.parametrize("weight", ["-1", "", "heavy", "nan", "[1, 2]"])
def test_a_bad_weight_is_named_by_its_line(safetrain, bert, weight):
    data = [row | {"w": "0,5"} for row in rows.labelled(20)]
    data[6]["w"] = weight

    outcome = safetrain("prepare", f"model={bert}", f"data={rows.write_csv(Path('a.csv'), data)}", "data.weight=w")

    [example] = outcome.refused("malformed-row")["examples"]
    assert (example["line"], example["column"]) == (8, "w")


def test_validation_is_neither_weighted_nor_smoothed(safetrain, bert):
    path = rows.write_csv(Path("a.csv"), [row | {"w": nth} for nth, row in enumerate(rows.labelled(40))])
    command = [f"model={bert}", f"data={path}", "train.lr=0", "train.max_steps=1", "checks.dry_run=false"]

    changed = safetrain(*command, "data.weight=w", "train.label_smoothing=0.5").expect(0)

    assert changed.report["metrics"] == safetrain(*command).report["metrics"]
    assert math.isfinite(changed.steps[0]["loss"])


def test_smoothing_is_refused_where_there_are_no_classes(safetrain, bert):
    command = [f"model={bert}", f"data={rows.write_jsonl(Path('a.jsonl'), jobs.measured(20))}"]

    assert "means nothing to regression" in safetrain(*command, "train.label_smoothing=0.1").expect(2).output


def test_a_routers_loss_is_not_dropped(safetrain, tmp_path):
    config = hf.MixtralConfig(**models.llama_config(num_key_value_heads=2).to_diff_dict() | {"model_type": "mixtral"})
    config.output_router_logits = True
    folder = models.save(tmp_path / "mixtral", hf.MixtralForCausalLM, config, models.letters("<s> $A"))
    command = ["check", f"model={folder}", f"data={rows.write_jsonl(Path('a.jsonl'), jobs.chats(20))}"]

    assert "has a loss of its own" in safetrain(*command, "train.label_smoothing=0.1").expect(2).output

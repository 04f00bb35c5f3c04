"""Schedules, class weights, keeping the best weights, and stopping early."""

import pytest
import torch
import transformers as hf

from safetrain.config.schema import Config
from safetrain.training.schedule import learning_rate
from tests.support import rows
from tests.support.reference import padded


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "inverse_sqrt", "constant"])
def test_a_schedule_is_transformers_own(schedule, warmup):
    config = Config(model={"name": "m"}, data={"path": "d"}, train={"lr": 1.0, "schedule": schedule, "warmup": warmup})
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = hf.get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, 10).lr_lambdas[0]

    assert [learning_rate(step + 1, 10, config.train) for step in range(10)] == pytest.approx(
        list(map(theirs, range(10)))
    )


def test_balanced_weights_give_torchs_weighted_loss(safetrain, bert_classifier, tmp_path):
    data = [{**row, "labels": int(i < 2)} for i, row in enumerate(rows.tokenised(10))]
    path = rows.write_jsonl(tmp_path / "a.jsonl", data)
    command = [f"model={bert_classifier}", f"data={path}", f"data.validation={path}", "train.lr=0", "train.max_steps=1"]

    outcome = safetrain(*command, "train.class_weights=balanced", "train.micro_batch_tokens=30", "device=cpu").expect(0)

    output = hf.AutoModelForSequenceClassification.from_pretrained(bert_classifier)(**(batch := padded(data)))
    weighted = torch.nn.functional.cross_entropy(output.logits, batch["labels"], torch.tensor([10 / 16, 10 / 4]))
    assert outcome.steps[0]["loss"] == pytest.approx(weighted.item(), abs=1e-6)
    assert outcome.report["metrics"]["validation"]["loss"] == pytest.approx(output.loss.item(), abs=1e-6)


@pytest.fixture
def overfitting(bert, reviews, tmp_path):
    """The validation labels contradict the training ones, so learning makes the score worse."""
    rows.write_csv(tmp_path / "other.csv", rows.labelled(30, ("eggs", "ham", "spam")))
    command = [f"model={bert}", f"data={reviews}", "data.validation=other.csv", "data.test=other.csv", "device=cpu"]
    return [*command, "train.lr=2e-2", "train.max_steps=40", "eval.every=4"]


def test_keep_best_exports_and_tests_the_best_weights(safetrain, overfitting):
    outcome = safetrain(*overfitting, "eval.keep_best=true").expect(0)

    scores = [line for line in outcome.lines("metrics.jsonl") if line.get("split") == "validation"]
    best = min(scores, key=lambda line: line["loss"])
    assert outcome.report["steps"] == {"planned": 40, "done": 40, "exported": best["step"]}
    assert best["loss"] < scores[-1]["loss"]
    again = safetrain("eval", f"model={outcome.model}", "data=other.csv", "device=cpu")
    losses = [*(each["loss"] for each in outcome.report["metrics"].values()), again.report["metrics"]["test"]["loss"]]
    assert losses == pytest.approx([best["loss"]] * 3, abs=1e-6)


def test_patience_stops_that_many_validations_after_the_best(safetrain, overfitting):
    outcome = safetrain(*overfitting, "eval.patience=2").expect(0)

    losses = [line["loss"] for line in outcome.lines("metrics.jsonl") if line.get("split") == "validation"]
    assert losses.index(min(losses)) == len(losses) - 3
    assert outcome.report["steps"]["exported"] == len(outcome.steps) == 4 * len(losses) < 40


def test_selection_needs_a_validation_split(safetrain, bert, reviews):
    outcome = safetrain(f"model={bert}", f"data={reviews}", "eval.patience=2", "data.validation_fraction=0")

    assert "need a validation split" in outcome.expect(2).output

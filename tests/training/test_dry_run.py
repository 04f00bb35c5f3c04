from itertools import count

import pytest
import torch
import transformers as hf

from safetrain.strategies.ddp import Ddp
from safetrain.tasks.classification import Classification
from safetrain.tasks.core.base import BaseTask
from tests.support import models, rows

pytestmark = pytest.mark.slow


def test_metric_code_is_rehearsed(safetrain, bert, reviews, monkeypatch):
    monkeypatch.setattr(Classification, "score_split", lambda *_: 1 / 0)

    outcome = safetrain(f"model={bert}", f"data={reviews}", "device=cpu")

    assert "ZeroDivisionError" in outcome.refused("dry-run-failed")["message"]
    assert outcome.report["ranks"] == [{"rank": 0, "dry_run": "failed", "device": "cpu"}]
    assert "1 / 0" in outcome.report["traceback"]


def test_the_save_is_rehearsed_and_leaves_nothing(safetrain, bert, reviews, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(hf.PreTrainedModel, "save_pretrained", full_disk)

    outcome = safetrain(f"model={bert}", f"data={reviews}")

    assert "the dry run" in outcome.refused("disk-space")["message"]
    assert sorted(path.name for path in outcome.folder.iterdir()) == ["config.yaml", "report.html", "report.json"]


def test_a_late_large_batch_runs_out_of_memory_before_step_1(safetrain, bert, tmp_path, monkeypatch):
    original, most = BaseTask.loss_terms, 600

    def small_device(task, model, batch):
        if batch.inputs["input_ids"].numel() > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(task, model, batch)

    monkeypatch.setattr(BaseTask, "loss_terms", small_device)
    data = rows.tokenised(300)
    data[5]["input_ids"] = [9] * 32
    command = [f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'train.jsonl', data)}", "train.epochs=1"]
    command += ["data.validation_fraction=0"]

    outcome = safetrain("check", *command).expect(0)

    assert outcome.finding("out-of-memory")["severity"] == "note"
    most = 31
    [example] = safetrain(*command).expect(3).report["findings"][-1]["examples"]
    assert (example["line"], example["detail"]) == (6, "has 32 tokens")


def test_an_index_computed_from_two_inputs_is_caught_without_weights(safetrain, bert, tmp_path, monkeypatch):
    original = hf.BertForSequenceClassification.forward

    def forward(self, input_ids, attention_mask, token_type_ids=None, labels=None):
        shifted = input_ids if token_type_ids is None else input_ids + 10 * token_type_ids
        return original(self, shifted, attention_mask, labels=labels)

    monkeypatch.setattr(hf.BertForSequenceClassification, "forward", forward)
    data = [{"input_ids": [9, 9], "token_type_ids": [0, 1], "labels": i % 2} for i in range(20)]
    data[7]["input_ids"] = [9, 60]

    outcome = safetrain(
        f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}", "data.validation_fraction=0"
    )

    finding = outcome.refused("index-out-of-range")
    assert "index 70, which overruns embeddings.word_embeddings" in finding["examples"][0]["detail"]
    assert [example["line"] for example in finding["examples"]] == [8]


def test_unused_parameters_are_noted_and_do_not_stop_ddp(on_ranks, tmp_path, reviews):
    config = models.bert_config(is_decoder=True, add_cross_attention=True)
    folder = models.save(tmp_path / "bert", hf.BertModel, config, models.tokenizer())

    outcome = on_ranks(f"model={folder}", f"data={reviews}", "device=cpu").expect(0)

    assert "crossattention" in outcome.finding("unused-parameters")["message"]


def test_a_non_finite_step_stops_before_the_update(safetrain, bert, reviews):
    outcome = safetrain(f"model={bert}", f"data={reviews}", "train.lr=1e30", "checks.dry_run=false").expect(3)

    finding = outcome.finding("non-finite-step")
    assert f"step {len(outcome.steps) + 1} " in finding["message"]
    assert finding["examples"][0]["file"] == str(reviews)
    assert outcome.report["status"] == "failed"
    assert not (outcome.folder / "model").exists()


def test_a_step_that_overflows_loss_scaling_is_run_again(safetrain, bert, reviews, monkeypatch):
    command = [f"model={bert}", f"data={reviews}", "train.lr=1e-2", "device=cpu", *models.DROPOUT]
    plain, gradient_norm, calls = safetrain(*command), Ddp.gradient_norm, count()

    def overflowing(strategy):
        if next(calls) % 3 == 0:
            strategy.model.classifier.bias.grad[0] = torch.inf
        return gradient_norm(strategy)

    monkeypatch.setattr(Ddp, "gradient_norm", overflowing)
    assert "gradient of step 1 is not finite" in safetrain(*command).refused("non-finite-step")["message"]
    monkeypatch.setattr(Ddp, "may_retry_overflow", True)

    torch.testing.assert_close(safetrain(*command).expect(0).weights, plain.weights, atol=0, rtol=0)


def test_steps_without_targets_are_harmless(safetrain, bert, tmp_path):
    data = rows.masked(6)
    for row in data[:4]:
        row["labels"] = [-100] * len(row["labels"])
    command = [f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}", "data.validation_fraction=0"]

    outcome = safetrain(*command, "train.batch_size=1", "train.epochs=1").expect(0)

    assert sorted(step["loss"] > 0 for step in outcome.steps) == [False] * 4 + [True] * 2
    assert all(weight.isfinite().all() for weight in outcome.weights.values())

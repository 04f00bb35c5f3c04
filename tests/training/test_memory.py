"""Evaluation saves and recovers memory as training does, and the advice fits the memory that ran out."""

import errno
from pathlib import Path

import pytest
import torch
import transformers as hf

from safetrain.config.schema import Config
from safetrain.tasks.classification import Classification
from safetrain.training.fast_paths import chunked_loss
from safetrain.training.memory import less_memory
from tests.support import jobs, models, rows

pytestmark = pytest.mark.slow

MOST_TOKENS = 100


def score_on_a_small_device(rank=None, patch=setattr):
    score = Classification.score
    failures = []

    def limited(task, model, batch, *args):
        if batch.inputs["input_ids"].numel() > MOST_TOKENS:
            failures.append(batch.inputs["input_ids"].numel())
            raise torch.OutOfMemoryError("CUDA out of memory")
        return score(task, model, batch, *args)

    patch(Classification, "score", limited)
    return failures


@pytest.fixture
def job(bert):
    train = rows.write_jsonl(Path("train.jsonl"), rows.tokenised(8))
    held_out = [{"input_ids": [0, *range(5 + n % 50, 13 + n % 50), 2], "labels": n % 2} for n in range(120)]
    validation = rows.write_jsonl(Path("validation.jsonl"), held_out)
    return [f"model={bert}", f"data={train}", f"data.validation={validation}", "train.max_steps=1", "device=cpu"]


def test_a_sharded_run_whose_validation_would_not_fit_is_refused(on_ranks, job):
    command = [*job, "strategy=fsdp", "train.micro_batch_tokens=200"]

    outcome = on_ranks(*command, prepare=score_on_a_small_device)

    outcome.refused("out-of-memory")
    on_ranks(*command, *outcome.pasted("out-of-memory"), prepare=score_on_a_small_device).expect(0)


def test_a_validation_learns_once_what_does_not_fit(safetrain, job, monkeypatch):
    command = [*job, "train.micro_batch_tokens=400", "checks.dry_run=false"]
    expected = safetrain(*command).report["metrics"]["validation"]
    failures = score_on_a_small_device(patch=monkeypatch.setattr)

    assert safetrain(*command).expect(0).report["metrics"]["validation"] == pytest.approx(expected)
    assert failures == [400, 200]


@pytest.mark.parametrize("command", ["train", "eval"])
def test_scoring_a_language_model_holds_only_a_chunk_of_logits(safetrain, llama, monkeypatch, command):
    path = rows.write_jsonl(Path("chats.jsonl"), jobs.chats(40))
    model = llama if command == "train" else safetrain(f"model={llama}", f"data={path}", "train.max_steps=1").model
    argv = [command, f"model={model}", f"data={path}", "device=cpu"]
    argv += [f"data.validation={path}", "train.max_steps=1"] if command == "train" else []
    [expected] = safetrain(*argv, "train.fast_paths=false").expect(0).report["metrics"].values()
    linear = torch.nn.functional.linear
    positions = []

    def recording(hidden, weight, bias=None):
        is_probe = weight.stride() == (0, 0)
        if len(weight) == models.LETTERS and not torch.is_grad_enabled() and not is_probe:
            positions.append(hidden.shape[:-1].numel())
        return linear(hidden, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", recording)
    monkeypatch.setitem(chunked_loss.LOGITS_AT_ONCE, "cpu", 16 * models.LETTERS)
    [scores] = safetrain(*argv).expect(0).report["metrics"].values()

    assert scores == pytest.approx(expected, rel=1e-5)
    assert 16 in positions
    assert max(positions) < 4 * 40  # Verification holds all logits of three rows. The split has forty.


@pytest.mark.parametrize(
    ("settings", "devices", "remedy"),
    [
        ({"strategy.name": "ddp"}, 8, "strategy=fsdp"),
        ({"strategy.name": "zero2"}, 8, "strategy=fsdp"),
        ({"strategy.name": "ddp"}, 1, "strategy=fsdp strategy.offload=true"),
        ({"strategy.name": "fsdp"}, 8, "strategy.offload=true"),
        ({"strategy.name": "ddp", "device": "cpu"}, 8, None),
        ({"strategy.name": "ddp", "train.optimizer": "adafactor"}, 8, None),
    ],
)
def test_the_advice_offers_the_next_degree_of_sharding(settings, devices, remedy):
    config = Config(model={"name": "m"}, data={"path": "d"}, device="cuda").updated(settings)

    remedies = less_memory(config, 1000, devices).split(", or ")

    assert [each for each in remedies if each.startswith("strategy")] == ([remedy] if remedy else [])


def wrapped_by_a_loader():
    error = OSError("Unable to load weights from the checkpoint file")
    error.__cause__ = MemoryError()
    return error


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("unable to mmap 9976570520 bytes from file <model.safetensors>: Cannot allocate memory (12)"),
        wrapped_by_a_loader(),
    ],
)
def test_main_memory_that_runs_out_while_loading_is_no_missing_model(safetrain, job, monkeypatch, error):
    def from_pretrained(*_, **__):
        raise error

    monkeypatch.setattr(hf.AutoModelForSequenceClassification, "from_pretrained", from_pretrained)

    finding = safetrain(*job).refused("out-of-memory")

    assert finding["message"] == "preparation ran out of main memory"
    assert finding["fix"].startswith("give the job more main memory")

"""CUDA, NCCL and half precision. Each run is a real process, since CUDA does not survive a fork."""

import pytest
import torch

from tests.support import models, rows
from tests.support.outcome import Outcome
from tests.support.programs import SAFETRAIN, finish, torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SHARDED = ["fsdp", "zero1", "zero2", "zero3"]
RANKS = [1, pytest.param(2, marks=pytest.mark.gpu(count=2))]
TOLERANCE = {"fp32": 1e-5, "bf16": 0.03, "fp16": 0.01}


@pytest.fixture
def job(roberta, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.masked(50))
    settings = ["train.optimizer=sgd", "train.batch_size=11", "train.micro_batch_tokens=60", "train.max_steps=12"]
    return [f"model={roberta}", f"data={data}", *settings, "train.lr=0.02", "train.gradient_checkpointing=true"]


@pytest.fixture
def on_gpu(arguments):
    """Under torchrun, so that NCCL runs even with one rank."""

    def run(*args, program):
        argv, folder = arguments([*args, "device=cuda"])
        return Outcome(*finish([*program, *argv]), folder)

    return run


def assert_follows(outcome, reference, tolerance):
    assert [s["loss"] for s in outcome.steps] == pytest.approx([s["loss"] for s in reference.steps], abs=tolerance)
    norms = [[step["grad_norm"] for step in each.steps] for each in (outcome, reference)]
    assert norms[0] == pytest.approx(norms[1], rel=3 * tolerance)
    torch.testing.assert_close(outcome.weights, reference.weights, atol=tolerance, rtol=0)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("precision", list(TOLERANCE))
@pytest.mark.parametrize("strategy", ["ddp", *SHARDED])
def test_each_strategy_and_precision_follows_the_cpu(safetrain, on_gpu, job, strategy, precision, ranks):
    outcome = on_gpu(*job, f"strategy={strategy}", f"train.precision={precision}", program=torchrun(ranks))

    assert_follows(outcome.expect(0), safetrain(*job, "device=cpu"), TOLERANCE[precision])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_offload_follows_the_cpu(safetrain, on_gpu, job, strategy, precision):
    settings = [f"strategy={strategy}", "strategy.offload=true", f"train.precision={precision}"]

    assert_follows(
        on_gpu(*job, *settings, program=SAFETRAIN).expect(0), safetrain(*job, "device=cpu"), TOLERANCE[precision]
    )


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("precision", list(TOLERANCE))
def test_dp_on_two_gpus_follows_the_cpu(safetrain, on_gpu, job, precision):
    outcome = on_gpu(*job, "strategy=dp", f"train.precision={precision}", program=SAFETRAIN)

    assert_follows(outcome.expect(0), safetrain(*job, "device=cpu"), TOLERANCE[precision])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2"])
def test_fp16_overflows_lose_no_step(safetrain, on_gpu, job, strategy):
    """With one row a step the gradients are large enough to overflow the first loss scales."""
    job = [*job, "train.batch_size=1", "train.max_steps=4"]

    outcome = on_gpu(*job, f"strategy={strategy}", "train.precision=fp16", program=SAFETRAIN)

    assert_follows(outcome.expect(0), safetrain(*job, "device=cpu"), TOLERANCE["fp16"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_generation_runs_in_bf16(on_gpu, marian, tmp_path, strategy):
    data = rows.write_csv(tmp_path / "a.csv", rows.pairs(40))

    outcome = on_gpu(f"model={marian}", f"data={data}", f"strategy={strategy}", program=SAFETRAIN).expect(0)

    assert (outcome.config["train"]["precision"], "bleu" in outcome.report["metrics"]["validation"]) == ("bf16", True)


def test_a_deterministic_run_is_bit_identical_with_and_without_the_dry_run(on_gpu, bert, reviews):
    command = [f"model={bert}", f"data={reviews}", "train.deterministic=true", "train.lr=1e-2", *models.DROPOUT]

    first, second = (
        on_gpu(*command, f"checks.dry_run={flag}", program=SAFETRAIN).expect(0) for flag in ("true", "false")
    )

    torch.testing.assert_close(first.weights, second.weights, atol=0, rtol=0)

import importlib.util
import json
from pathlib import Path

import pytest
import torch

from safetrain.strategies import hardware
from safetrain.strategies.fsdp import Fsdp
from safetrain.strategies.zero import Zero
from tests.support import rows


@pytest.fixture
def job(bert, reviews):
    return [f"model={bert}", f"data={reviews}", "device=cpu"]


def test_dp_says_when_it_has_one_device(safetrain, job):
    assert "runs on one device" in safetrain(*job, "strategy=dp").expect(0).finding("one-device")["message"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["strategy.offload=true"], "strategy=ddp cannot offload"),
        (["strategy=zero2", "train.optimizer=adafactor"], "Adafactor works on whole matrices"),
        (["strategy=fsdp", "train.optimizer=adafactor"], "Adafactor works on whole matrices"),
        (["strategy=zero2", "strategy.deepspeed_config=absent.json"], "cannot be read"),
        (["strategy=fsdp", "strategy.deepspeed_config=absent.json"], "reads no DeepSpeed config"),
        (["train.precision=fp16"], "fp16 needs a GPU"),
    ],
)
def test_settings_that_cannot_work_are_status_2(safetrain, job, settings, message):
    assert message in safetrain(*job, *settings).expect(2).output


def test_a_missing_extra_names_the_install_command(safetrain, job, monkeypatch):
    original = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "deepspeed" else original(name, *a)
    )

    assert "pip install 'deepspeed" in safetrain(*job, "strategy=zero3").expect(2).output


def test_accelerates_own_flags_cannot_win_or_lose_unnoticed(safetrain, job, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    outcome = safetrain(*job)

    outcome.refused("engine-config-conflict")
    fixed = safetrain(*job, *outcome.pasted("engine-config-conflict")).expect(0)
    monkeypatch.delenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
    assert fixed.steps[0]["grad_norm"] == safetrain(*job, "train.precision=bf16").steps[0]["grad_norm"]


@pytest.mark.parametrize(
    ("own", "fix"),
    [
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}, "train.batch_size=8"),
        ({"gradient_clipping": 0.5}, "train.max_grad_norm=0.5"),
        ({"zero_optimization": {"stage": 3}}, "strategy.name=zero3"),
        ({"bf16": {"enabled": True}}, "train.precision=bf16"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.001}}}, "train.lr=0.001"),
        ({"scheduler": {"type": "WarmupLR"}}, "train.schedule=constant"),
        ({"optimizer": {"type": "Lamb"}}, "remove it from the file"),
    ],
)
def test_a_deepspeed_config_that_differs_is_refused(safetrain, job, own, fix):
    Path("zero.json").write_text(json.dumps(own))

    outcome = safetrain(*job, "strategy=zero2", "strategy.deepspeed_config=zero.json")

    assert outcome.refused("engine-config-conflict")["fix"].startswith(fix)


def record_engines(rank):
    """Leaves in a file what share of the weights each new strategy holds on this rank, and DeepSpeed's bucket size."""
    for kind in (Fsdp, Zero):

        def recording(self, model, *args, original=kind.__init__):
            whole = sum(each.numel() for each in model.parameters())
            original(self, model, *args)
            local = [
                each.to_local() if hasattr(each, "to_local") else getattr(each, "ds_tensor", each)
                for each in model.parameters()
            ]
            bucket = self._engine.zero_reduce_bucket_size() if isinstance(self, Zero) else None
            Path(f"strategy{rank}.json").write_text(json.dumps([sum(each.numel() for each in local) / whole, bucket]))

        kind.__init__ = recording


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_each_rank_holds_half_and_a_users_config_reaches_deepspeed(on_ranks, job, strategy):
    auto = {
        "train_batch_size": "auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    }
    Path("zero.json").write_text(json.dumps({**auto, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1234}}))
    setting = "strategy=fsdp" if strategy == "fsdp" else "strategy.deepspeed_config=zero.json"

    outcome = on_ranks("check", *job, setting, prepare=record_engines).expect(0)

    assert outcome.config["strategy"]["name"] == ("fsdp" if strategy == "fsdp" else "zero3")
    for rank in (0, 1):
        share, bucket = json.loads(Path(f"strategy{rank}.json").read_text())
        assert (share, bucket) == (pytest.approx(0.5, abs=0.01), None if strategy == "fsdp" else 1234)


@pytest.mark.slow
def test_layer_drop_cannot_strand_sharded_ranks(on_ranks, marian, tmp_path):
    command = [f"model={marian}", f"data={rows.write_csv(tmp_path / 'a.csv', rows.pairs(20))}", "device=cpu"]
    command += ["model.config.encoder_layerdrop=0.5", "train.batch_size=4"]
    on_ranks(*command).expect(0)

    outcome = on_ranks(*command, "strategy=fsdp")

    outcome.refused("engine-config-conflict")
    on_ranks(*command, "strategy=fsdp", *outcome.pasted("engine-config-conflict")).expect(0)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2"])
def test_all_ranks_stop_at_a_non_finite_step(on_ranks, job, strategy):
    outcome = on_ranks(*job, f"strategy={strategy}", "train.lr=1e30", "checks.dry_run=false").expect(3)

    assert outcome.finding("non-finite-step")["ranks"] == []
    assert not (outcome.folder / "model").exists()


@pytest.mark.slow
def test_adafactor_is_the_same_on_two_ranks(safetrain, on_ranks, job):
    command = [*job, "train.optimizer=adafactor", "train.lr=1e-2"]

    one, two = safetrain(*command).expect(0), on_ranks(*command).expect(0)

    assert [s["loss"] for s in two.steps] == pytest.approx([s["loss"] for s in one.steps], abs=1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees this machine's GPU")
def test_a_gpu_that_torch_does_not_see_is_warned_of(safetrain, job, tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    outcome = safetrain("check", *job, "device=auto").expect(0)

    assert safetrain("check", *job, *outcome.pasted("gpus-unused")).codes == []

"""`safetrain plan`, and what the other commands do with its estimate. No model here has a file of weights."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import transformers as hf

from tests.support import models, rows

SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
PARAMETERS = 6_738_415_616
pytestmark = pytest.mark.slow


@pytest.fixture
def job():
    hf.LlamaConfig(**SEVEN_B, dtype="bfloat16").save_pretrained("7b")
    models.tokenizer().save_pretrained("7b")
    data = rows.write_jsonl(Path("texts.jsonl"), [{"text": f"w{i % 40} w{i // 40} " * 149} for i in range(64)])
    return ["model=7b", f"data={data}", "data.validation_fraction=0", "train.batch_size=32", "train.epochs=3"]


def plan_of(outcome):
    return json.loads((outcome.expect(0).folder / "plan.json").read_text())


def machine(gpus, memory):
    return [f"plan.gpus={gpus}", f"plan.gpu_memory={memory}", "plan.host_memory=500GB"]


def test_a_plan_counts_the_run_and_its_best_option_can_be_pasted(safetrain, job):
    outcome = safetrain("plan", *job, *machine(8, "40GB"))

    plan = plan_of(outcome)
    assert plan["parameters"] == {"total": PARAMETERS, "trained": PARAMETERS}
    assert (plan["steps"], plan["tokens"], plan["checkpoint_bytes"]) == (6, 3 * 64 * 300, 12 * PARAMETERS)
    assert not plan["configured"]["fits"]
    state = [plan["configured"]["parts"][part] for part in ("weights", "gradients", "optimizer")]
    assert state == pytest.approx([4 * PARAMETERS, 4 * PARAMETERS, 8 * PARAMETERS], rel=0.001)
    kinds = [option["changes_result"] for option in plan["options"]]
    assert kinds == sorted(kinds)
    assert set(kinds) == {False, True}
    assert "unmeasured" in outcome.output
    best = plan["options"][0]
    assert "strategy=fsdp" in best["overrides"]
    pasted = plan_of(safetrain("plan", *job, *machine(8, "40GB"), *best["overrides"]))["configured"]
    assert (pasted["fits"], pasted["device_bytes"]) == (True, best["device_bytes"])


def test_one_small_gpu_and_little_main_memory_leave_only_qlora(safetrain, job, monkeypatch):
    importlib.import_module("peft.tuners.lora.bnb")  # peft remembers that bitsandbytes is installed.
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # A plan does not need the extra.

    plan = plan_of(safetrain("plan", *job, "plan.gpus=1", "plan.gpu_memory=12GB", "plan.host_memory=8GB"))

    assert plan["options"]
    assert all("model.quantize=nf4" in each["overrides"] and each["changes_result"] for each in plan["options"])


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_looked_for(safetrain, job):
    outcome = safetrain(*job, "plan.host_memory=32GB")

    assert "of main memory, and has 32" in outcome.refused("out-of-memory")["message"]
    assert "adapter=lora" in outcome.pasted("out-of-memory")


def test_the_token_budget_is_lowered_until_the_run_fits(safetrain, job):
    def configured(memory):
        return plan_of(safetrain("plan", *job, "adapter=lora", *machine(1, memory)))["configured"]

    roomy, tight = configured("200GB"), configured("24GB")

    assert roomy["fits"]
    assert tight["fits"]
    assert tight["micro_batch_tokens"] < roomy["micro_batch_tokens"]
    assert tight["parts"]["weights"] == pytest.approx(2 * PARAMETERS, rel=0.02)


def test_gpus_that_do_not_divide_over_the_nodes_are_refused(safetrain, job):
    assert "evenly over 2 nodes" in safetrain("plan", *job, "plan.gpus=3", "plan.nodes=2").expect(2).output

"""The variable-length kernel, and verification in half precision."""

import random
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.support import gpu_faults, models, rows

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 24, "initializer_range": 0.1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
# Each keeps its window or its chunks in the mask alone.
WINDOWED = {
    "phimoe": {"sliding_window": 8, "num_local_experts": 2, "router_jitter_noise": 0.0},
    "qwen2_moe": {**EXPERTS, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
    "llama4_text": {"attention_chunk_size": 8, "moe_layers": [], "intermediate_size_mlp": 24},
}


@pytest.fixture
def job_of(tmp_path):
    """Many rows that fit in a window, and a few that do not."""

    def make(name, **settings):
        config = hf.AutoConfig.for_model(name, **SIZES, **HEADS, **IDS, **settings)
        folder = models.save(tmp_path / name, hf.AutoModelForCausalLM.from_config, config)
        rng = random.Random(0)
        lengths = [rng.randint(4, 8) for _ in range(26)] + [rng.randint(70, 100) for _ in range(6)]
        ids = [rows.token_ids(rng, length) for length in lengths]
        data = rows.write_jsonl(tmp_path / "a.jsonl", [{"input_ids": each, "labels": each} for each in ids])
        step = ["train.optimizer=sgd", "train.lr=0.1", "train.max_steps=1", "checks.dry_run=false"]
        return [f"model={folder}", f"data={data}", "task=causal_lm", "data.validation_fraction=0", *step]

    return make


def update_of(outcome):
    before = load_file(Path(outcome.config["model"]["name"], "model.safetensors"))
    return torch.cat([(outcome.weights[name] - weight).flatten() for name, weight in before.items()])


def assert_same_update(fast, plain):
    assert (update_of(fast) - update_of(plain)).norm() < 0.1 * update_of(plain).norm()


@pytest.mark.parametrize("name", WINDOWED)
def test_a_window_that_is_only_in_the_mask_is_kept(on_gpus, job_of, name):
    command = job_of(name, **WINDOWED[name])

    fast = on_gpus(*command, ranks=None).expect(0)

    assert "padding-free batches" in fast.output
    assert fast.codes == []
    assert_same_update(fast, on_gpus(*command, "train.fast_paths=false", ranks=None).expect(0))


def test_verification_notices_a_kernel_that_ignores_a_window(on_gpus, job_of):
    command = job_of("phimoe", **WINDOWED["phimoe"])

    fast = on_gpus(*command, ranks=None, prepare=gpu_faults.ignore_windows).expect(0)

    assert fast.finding("fast-path-off")["message"] == "a fast path is switched off: variable-length attention"


def test_verification_notices_a_fault_that_is_only_in_the_gradient(on_gpus, job_of):
    outcome = on_gpus(*job_of("llama"), "strategy=zero2", prepare=gpu_faults.halve_the_heads_gradient).expect(0)

    finding = outcome.finding("fast-path-off")
    assert finding["message"] == "a fast path is switched off: chunked loss"
    assert finding["why"].startswith("the gradient would differ")


@pytest.mark.parametrize(("name", "settings"), [("llama", {}), ("mistral", {"sliding_window": 128})])
def test_the_kernel_runs_where_the_mask_hides_only_padding(on_gpus, job_of, name, settings):
    command = job_of(name, **settings)

    fast = on_gpus(*command, ranks=None, prepare=gpu_faults.count_kernel_calls).expect(0)

    assert "variable-length attention" in fast.output
    assert len(Path("kernel.txt").read_text().split()) > 2 * SIZES["num_hidden_layers"]
    assert_same_update(fast, on_gpus(*command, "train.fast_paths=false", ranks=None).expect(0))


def test_attention_that_needs_half_precision_is_verified_in_it(on_gpus, bert, reviews):
    command = [f"model={bert}", f"data={reviews}", "task=masked_lm", "train.max_steps=1"]

    outcome = on_gpus(*command, ranks=None, prepare=gpu_faults.need_half_precision).expect(0)

    assert outcome.codes == []
    assert "chunked loss" in outcome.output

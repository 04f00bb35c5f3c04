"""`safetrain.train` leaves a notebook's later cells as they would have been."""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import safetrain
from tests.support import models, rows
from tests.support.machines import CPU, SIMULATED_GPUS
from tests.support.ranks import run_function


def global_state():
    return {
        "attention": ALL_ATTENTION_FUNCTIONS["sdpa"],
        "mask": ALL_MASK_ATTENTION_FUNCTIONS["sdpa"],
        "accelerate": dict(vars(AcceleratorState())),
        "linear": torch.nn.functional.linear,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "random": torch.get_rng_state().tolist(),
        "group": torch.distributed.is_initialized(),
        "environment": dict(os.environ),
        "path": list(sys.path),
    }


def train_between_two_cells():
    folder = models.save(Path("bert"), hf.BertModel, models.bert_config(), models.tokenizer())
    command = [f"model={folder}", f"data={rows.write_csv(Path('a.csv'), rows.labelled(30))}", "data.cache_dir=cache"]
    command += [
        "train.max_steps=1",
        "train.deterministic=true",
        "collator._target_=transformers.DataCollatorWithPadding",
    ]
    accelerator = Accelerator(mixed_precision="bf16")
    before = global_state()

    for strategy in ("ddp", "zero3"):
        report = safetrain.train([*command[: 6 if strategy == "ddp" else 5], f"strategy={strategy}", "resume=never"])
        assert report.ok, report
        assert global_state() == before
    assert accelerator.mixed_precision == "bf16"


@pytest.mark.slow
@pytest.mark.parametrize("machine", [CPU, SIMULATED_GPUS], ids=["cpu", "simulated"])
def test_no_librarys_global_state_stays_changed(machine):
    statuses, output = run_function(f"{__name__}:train_between_two_cells", None, machine)

    assert statuses == [0], output

"""A user's own task, optimizer and loss settings on CUDA."""

from pathlib import Path

import pytest

from tests.support import jobs, rows
from tests.support.machines import REFERENCE

OWN = "tests.support.custom_code"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2"])
@pytest.mark.parametrize("case", ["task", "loss"])
def test_it_follows_the_cpu_in_bf16(safetrain, on_gpus, bert, llama, case, strategy):
    if case == "task":
        command = [f"model={bert}", f"data={rows.write_jsonl(Path('a.jsonl'), rows.pairs(20))}"]
        command.append(f"task={OWN}.InBatchNegatives")
    else:
        data = [row | {"w": nth % 3} for nth, row in enumerate(jobs.chats(20))]
        command = [f"model={llama}", f"data={rows.write_jsonl(Path('a.jsonl'), data)}", "data.weight=w"]
        command.append("train.label_smoothing=0.1")
    command += [f"optimizer._target_={OWN}.SignMomentum", "train.lr=0.01", "train.max_steps=2"]

    trained = on_gpus(*command, f"strategy={strategy}").expect(0)

    expected = [step["loss"] for step in safetrain(*command, *REFERENCE).steps]
    assert [step["loss"] for step in trained.steps] == pytest.approx(expected, rel=0.05)
    assert "fast-path-off" not in trained.codes

"""What a user's own script does on each rank."""

import os

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safetrain
from benchmarks.planted import PLANTED, classifier, trainer_of
from tests.support.reference import padded


def dry_run_and_guard():
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{os.environ['SAFETRAIN_STORE_FILE']}", rank=rank, world_size=2)
    parts = classifier()
    model, batch = DistributedDataParallel(parts["model"]), padded(parts["train_dataset"][:4])
    assert safetrain.dry_run(model, batch).dry_runs == ["passed", "passed"]
    batch["labels"][2] += 2 * rank

    report = safetrain.dry_run(model, batch)

    assert (report.ok, report.dry_runs) == (False, ["passed", "failed"])
    assert [(each.code, each.ranks, each.examples[0].row) for each in report.findings] == [
        ("label-out-of-range", (1,), 2)
    ]
    planted = PLANTED["a_class_beyond_the_head"]
    with pytest.raises(safetrain.SafetrainError, match="on rank 1"):
        safetrain.guard(trainer_of(planted, rank == 1, "out")).train()
    assert safetrain.guard(trainer_of(planted, False, "out")).train().global_step == 4

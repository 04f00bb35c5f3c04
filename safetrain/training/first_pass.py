"""A pass without gradients over all of a step's rows, for a task whose loss needs one."""

from dataclasses import replace

import numpy as np
import torch

from safetrain.models.randomness import seed_everything
from safetrain.strategies.base import Strategy
from safetrain.tasks.core.batch import FIRST_PASS, Batch
from safetrain.training.job import Job


def with_first_pass(job: Job, strategy: Strategy, step: int, batches: list[Batch]) -> list[Batch]:
    """Returns this rank's micro-batches, each with its rows' part of what the task makes of the whole step."""
    task = job.task
    own: dict[int, torch.Tensor] = {}
    for nth, batch in enumerate(batches):
        # The same dropout as in the pass with gradients.
        seed_everything(job.config.train.seed, step, job.group.world.rank, nth)
        with torch.no_grad(), strategy.autocast():
            outputs = task.run_first_pass(strategy.model, strategy.placed(batch))
        own.update(zip(batch.indices.tolist(), (row.clone() for row in outputs.float().cpu()), strict=False))
        job.group.activity.tick()

    by_index = {index: output for part in job.group.gather(own) for index, output in part.items()}
    order = sorted(by_index)
    coupled = task.couple_rows(torch.stack([by_index[index] for index in order])).detach()

    def part_of(batch: Batch) -> torch.Tensor:
        places = np.searchsorted(order, batch.indices) if len(batch.indices) else np.zeros(len(batch.row_tokens), int)
        return coupled[places]

    return [replace(batch, inputs={**batch.inputs, FIRST_PASS: part_of(batch)}) for batch in batches]

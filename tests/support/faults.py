"""Faults to plant in a rank, as `prepare` for `run_ranks`."""

import os
import time
from dataclasses import dataclass

from safetrain.tasks.base import Task


@dataclass
class RaiseInForward:
    """The guilty ranks raise in their nth real forward pass, and leave the time in a file."""

    guilty: tuple
    nth: int
    stamp: os.PathLike

    def __call__(self, rank):
        original, calls = Task.loss_terms, []

        def loss_terms(task, model, batch):
            calls.append(None)
            if len(calls) == self.nth:
                self.stamp.write_text(str(time.time()))
                self.strike()
            return original(task, model, batch)

        if rank in self.guilty:
            Task.loss_terms = loss_terms

    def strike(self):
        raise RuntimeError("planted fault")

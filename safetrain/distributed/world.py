"""This process's place among the ranks, as its launcher described it."""

import os
from dataclasses import dataclass

from safetrain.distributed import slurm

# Set by `nproc=N`, whose ranks meet in a file and so open no rendezvous port.
STORE_FILE = "SAFETRAIN_STORE_FILE"
LAUNCHER_PID = "SAFETRAIN_LAUNCHER_PID"
# Where `safetrain.train` wants a copy of the report from the ranks that it started.
REPORT_FILE = "SAFETRAIN_REPORT_FILE"
# Set by a sweep for the process that runs one trial.
TRIAL = "SAFETRAIN_TRIAL"
# Set along with torch's variables in a rank that is a task of `srun`.
_SLURM_TASK = "SAFETRAIN_SLURM_TASK"


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launched: bool = False
    is_slurm_task: bool = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @classmethod
    def from_environment(cls) -> "World":
        """Under `srun` it first sets torch's variables, which torch and DeepSpeed read too."""
        if "RANK" not in os.environ and slurm.is_one_of_several_tasks(os.environ):
            os.environ.update(slurm.torch_variables(os.environ) | {_SLURM_TASK: "1"})
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls()
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or local_rank + 1)
        rank = int(os.environ["RANK"])
        size = int(os.environ["WORLD_SIZE"])
        return cls(rank, size, local_rank, local_size, launched=True, is_slurm_task=_SLURM_TASK in os.environ)

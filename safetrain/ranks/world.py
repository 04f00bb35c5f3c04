"""This process's place among the ranks, as its launcher described it."""

import os
from dataclasses import dataclass

# Set by `nproc=N`, whose ranks meet in a file and so open no rendezvous port.
STORE_FILE = "SAFETRAIN_STORE_FILE"
LAUNCHER_PID = "SAFETRAIN_LAUNCHER_PID"
# Where `safetrain.train` wants a copy of the report from the ranks that it started.
REPORT_FILE = "SAFETRAIN_REPORT_FILE"
# Set by a sweep for the process that runs one trial.
TRIAL = "SAFETRAIN_TRIAL"


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launched: bool = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @classmethod
    def from_environment(cls) -> "World":
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls()
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or local_rank + 1)
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), local_rank, local_size, launched=True)

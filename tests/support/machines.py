"""The kinds of machine that a test may run on."""

import os
from dataclasses import dataclass
from pathlib import Path

SIMULATOR = Path(__file__).parent / "simulated_gpu"


@dataclass(frozen=True)
class Machine:
    name: str
    device: str

    @property
    def variables(self):
        """What a process needs in its environment, from its start, to be on this machine."""
        if self.name != "simulated":
            return {}
        path = os.pathsep.join(filter(None, [str(SIMULATOR), os.environ.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, "SIMULATED_GPUS": "2", "CUDA_VISIBLE_DEVICES": "0,1", "TORCHDYNAMO_DISABLE": "1"}


CPU = Machine("cpu", "cpu")
SIMULATED_GPUS = Machine("simulated", "cuda")
REAL_GPUS = Machine("real", "cuda")
# For the run that a GPU's is compared with. A dry run changes no result, and takes a third of a tiny run's time.
REFERENCE = ("device=cpu", "checks.dry_run=false")

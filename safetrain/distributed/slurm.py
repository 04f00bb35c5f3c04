"""Tasks that `srun` started directly, described in the variables that torchrun would have set."""

import re
from collections.abc import Mapping

_FIRST_PORT = 20000
_PORTS = 10000


def is_one_of_several_tasks(environment: Mapping[str, str]) -> bool:
    """A batch script sees SLURM_NTASKS too, but only a task of `srun` sees the variables of a step."""
    return int(environment.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and "SLURM_PROCID" in environment


def torch_variables(environment: Mapping[str, str]) -> dict[str, str]:
    tasks_per_node = _expanded(environment["SLURM_STEP_TASKS_PER_NODE"])
    # Jobs and steps that share a node get different ports.
    offset = int(environment["SLURM_JOB_ID"]) * 101 + int(environment["SLURM_STEP_ID"])
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks_per_node[int(environment["SLURM_NODEID"])],
        "MASTER_ADDR": environment.get("MASTER_ADDR") or _first_host(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(_FIRST_PORT + offset % _PORTS),
    }


def _expanded(counts: str) -> list[str]:
    """Expands `8(x2),4` to 8, 8 and 4."""
    return [count for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def _first_host(hosts: str) -> str:
    """Returns `gpu03` for `gpu[03-05,09],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]

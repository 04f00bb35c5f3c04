"""Ranks find each other under torchrun's restarts and under srun."""

import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch.distributed as dist

from safetrain.distributed import rendezvous, slurm
from safetrain.distributed.world import World
from safetrain.findings import SafetrainError

RANKS = [World(rank, 2, 0, 1, launched=True) for rank in range(2)]
STEP = {
    "SLURM_JOB_ID": "12",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[03-04,09]",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


@pytest.fixture
def agent_store(monkeypatch):
    """The store of a torchrun agent, which outlives its ranks."""
    store = dist.HashStore()
    monkeypatch.setattr(rendezvous, "_launchers_store", lambda: store)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    return store


def meet():
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda world: rendezvous.connect(world, 30), RANKS))


def test_ranks_meet_afresh_whatever_earlier_attempts_have_left(agent_store):
    meet()[0].set("failed", "")
    for world in RANKS:  # Attempts in which the other node never came.
        with pytest.raises(SafetrainError, match=rf"on rank {1 - world.rank}"):
            rendezvous.connect(world, 0)

    first, second = meet()

    first.set("hello", "")
    assert second.check(["hello"])
    assert not second.check(["failed"])


def test_rank_0_stays_until_the_other_nodes_agents_are_in_torchruns_own_exit_barrier(agent_store, monkeypatch):
    from torch.distributed.elastic.agent.server import api
    from torch.distributed.elastic.utils.store import barrier

    monkeypatch.setenv("GROUP_WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    agents = dist.PrefixStore("none", agent_store)
    agents.set("torchelastic/role_info/0", "")

    with ThreadPoolExecutor(2) as pool:
        rank_0 = pool.submit(rendezvous.outlast_other_nodes, RANKS[0])
        assert not wait([rank_0], 0.3).done
        pool.submit(barrier, agents, 2, api._TERMINAL_STATE_SYNC_ID, 30)
        rank_0.result(30)
        barrier(agents, 2, api._TERMINAL_STATE_SYNC_ID, 30)


def test_a_task_of_srun_knows_its_place():
    variables = slurm.torch_variables(STEP)

    assert variables.pop("MASTER_PORT") != slurm.torch_variables(STEP | {"SLURM_STEP_ID": "1"})["MASTER_PORT"]
    assert variables == {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "gpu03",
    }


@pytest.mark.parametrize(("hosts", "first"), [("a,b", "a"), ("r[1-2]n[07-09],x", "r1n07"), ("big1,gpu[1,3]", "big1")])
def test_the_first_node_hosts_the_rendezvous(hosts, first):
    assert slurm.torch_variables(STEP | {"SLURM_STEP_NODELIST": hosts})["MASTER_ADDR"] == first


@pytest.mark.parametrize(
    ("variables", "world"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, World()),
        (STEP | {"RANK": "3", "WORLD_SIZE": "4"}, World(3, 4, launched=True)),
    ],
    ids=["a batch script", "torchrun under srun"],
)
def test_slurms_variables_count_only_in_a_task_with_no_other_launcher(monkeypatch, variables, world):
    monkeypatch.setattr(os, "environ", variables)

    assert World.from_environment() == world

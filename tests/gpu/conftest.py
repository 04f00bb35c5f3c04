"""Each test here runs on simulated GPUs in `make test`, and on real ones in `make gpu-check`."""

from functools import partial

import pytest
import torch

from tests.support.gpu_faults import share_the_first_gpu
from tests.support.machines import REAL_GPUS, SIMULATED_GPUS
from tests.support.outcome import Outcome
from tests.support.ranks import run_ranks


@pytest.fixture(
    params=[
        pytest.param(SIMULATED_GPUS, id="simulated", marks=pytest.mark.slow),
        pytest.param(REAL_GPUS, id="real", marks=[pytest.mark.slow, pytest.mark.gpu]),
    ]
)
def machine(request):
    return request.param


@pytest.fixture
def gpu_count(machine):
    return 2 if machine == SIMULATED_GPUS else torch.cuda.device_count()


def _prepare_all(steps, rank):
    for step in filter(None, steps):
        step(rank)


@pytest.fixture
def on_gpus(arguments, machine, gpu_count):
    """Runs the command on two ranks, or with `ranks=None` in one process that no launcher started.

    On a machine with one GPU, DDP's two ranks share it over gloo, and a sharded strategy gets one rank.
    """

    def run(*args, ranks=2, prepare=None):
        argv, folder = arguments([*args, "device=cuda"])
        share = None
        if ranks and ranks > gpu_count:
            if any(each.startswith(("strategy=fsdp", "strategy=zero")) for each in argv):
                ranks = gpu_count
            else:
                share = share_the_first_gpu
        statuses, output = run_ranks(argv, ranks, partial(_prepare_all, [share, prepare]), machine)
        assert len(set(statuses)) == 1, (statuses, output)
        return Outcome(statuses[0], output, folder)

    return run


@pytest.fixture
def on_simulated_gpus(arguments):
    """For what only the simulator can plant or count."""

    def run(*args, ranks=2, prepare=None):
        argv, folder = arguments([*args, "device=auto"])
        statuses, output = run_ranks(argv, ranks, prepare, SIMULATED_GPUS)
        assert len(set(statuses)) == 1, (statuses, output)
        return Outcome(statuses[0], output, folder)

    return run

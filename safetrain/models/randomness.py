"""The random generators that a model or a collator may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_everything(*parts: int) -> None:
    seed = int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0])
    torch.manual_seed(seed)
    # Speech models draw their masks from numpy, and some models their dropped layers from Python.
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def random_state_kept(gpus: bool = True) -> Iterator[None]:
    """A GPU that nothing has used yet is left alone, since asking for its state would start it."""
    cuda = torch.cuda.get_rng_state_all() if gpus and torch.cuda.is_initialized() else None
    mps = torch.mps.get_rng_state() if gpus and torch.backends.mps.is_available() else None
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        if cuda is not None:
            torch.cuda.set_rng_state_all(cuda)
        if mps is not None:
            torch.mps.set_rng_state(mps)

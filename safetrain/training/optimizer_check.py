"""Trying a user's optimizer on a few numbers: whether it runs, can be resumed, and can be sharded."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from safetrain.findings import refusal, usage_error
from safetrain.findings.codes import INVALID_CONFIG
from safetrain.findings.text import describe_error
from safetrain.models.randomness import random_state_kept, seed_everything
from safetrain.strategies import optimizer_state
from safetrain.training.optimizer import OptimizerFactory

_STEPS = 6
_WIDTH = 4


def check_optimizer(
    factory: OptimizerFactory, dims: Collection[int], device: torch.device, strategy: str | None, saves: bool
) -> None:
    """`dims` are the numbers of dimensions of the trained parameters. `strategy` is a sharded one's name, or None."""
    name = factory.kind.__name__
    # A flat shard would be exempt from weight decay, where a strategy groups parameters before it cuts them.
    train = partial(_train, replace(factory, lr=0.1, lr_scale={}, weight_decay=0), dims, device)
    try:
        whole = train()
    except Exception as error:  # The user's optimizer may raise anything.
        tried = (
            f"it was tried on small parameters of {' and '.join(map(str, sorted(dims)))} dimensions, like the model's"
        )
        fix = "correct its arguments under optimizer, or choose one that takes lr, all parameters and no closure"
        raise refusal(INVALID_CONFIG, f"{name} cannot be used: {describe_error(error)}", fix, tried) from None
    if saves and not _gives(whole, partial(train, resume_at=_STEPS // 2)):
        message = f"{name} keeps state outside its `state` and `param_groups`, so a resumed run would differ"
        raise usage_error(message, "checkpoint.keep=0, or choose another optimizer")
    if strategy and not _gives([_first_shard(weight) for weight in whole], partial(train, sharded=True)):
        message = f"{name} works on whole matrices, and strategy={strategy} cuts them up"
        raise usage_error(message, "strategy=ddp, or choose another optimizer")
    if strategy == "zero3" and not _gives(whole, partial(train, steps_emptied_groups=True)):
        message = f"{name} counts the calls of its `step`, and strategy=zero3 calls it once for each parameter group"
        raise usage_error(message, "strategy=fsdp, or choose another optimizer")


def _gives(expected: list[Tensor], train: Callable[[], list[Tensor]]) -> bool:
    try:
        torch.testing.assert_close(train(), expected, rtol=1e-4, atol=1e-6)
    except Exception:  # An optimizer that cannot work this way may raise anything.
        return False
    return True


def _first_shard(tensor: Tensor) -> Tensor:
    return tensor.flatten().chunk(2)[0]


def _train(
    factory: OptimizerFactory,
    dims: Collection[int],
    device: torch.device,
    resume_at: int | None = None,
    sharded: bool = False,
    steps_emptied_groups: bool = False,
) -> list[Tensor]:
    """Returns the weights after a few steps on random gradients. If `sharded`, it is the first of two ranks."""
    generator = torch.Generator().manual_seed(0)

    def draw() -> list[Tensor]:
        tensors = [torch.randn((_WIDTH,) * count, generator=generator) for count in sorted(dims)]
        return [(_first_shard(tensor) if sharded else tensor).to(device, copy=True) for tensor in tensors]

    weights = nn.ParameterList(draw())
    optimizer = factory(weights)
    with random_state_kept():
        for step in range(_STEPS):
            if step == resume_at:
                optimizer = _resumed(optimizer, factory(weights))
            for weight, gradient in zip(weights, draw(), strict=True):
                weight.grad = gradient
            seed_everything(step)
            optimizer.step()
            if steps_emptied_groups:
                _step_with_emptied_groups(optimizer)
    return [weight.detach() for weight in weights]


def _step_with_emptied_groups(optimizer: torch.optim.Optimizer) -> None:
    """This is what a group sees while ZeRO-3 updates another one."""
    parameters = [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = []
    optimizer.step()
    for group, own in zip(optimizer.param_groups, parameters, strict=True):
        group["params"] = own


def _resumed(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> torch.optim.Optimizer:
    for parameter, state in old.state.items():
        for key, tensor in optimizer_state.as_tensors(state):
            name, value = optimizer_state.scalar_entry(key, tensor, tensor.device)
            new.state[parameter][name] = value
    optimizer_state.restore_group_numbers(new, optimizer_state.group_numbers(old))
    return new

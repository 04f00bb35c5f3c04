from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from safetrain.config.schema import Config, TrainConfig
from safetrain.training.plan import Costs, Plan, assign_micro_batches, cheapest_cuts
from safetrain.training.schedule import learning_rate


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 5))
def test_each_row_is_used_once_an_epoch(count, batch_size, seed):
    plan = Plan.of(count, TrainConfig(batch_size=batch_size, seed=seed, epochs=2))
    steps = [plan.rows(step) for step in range(1, plan.steps + 1)]

    assert plan.steps == 2 * -(-count // batch_size)
    for epoch in (steps[: plan.steps // 2], steps[plan.steps // 2 :]):
        assert sorted(np.concatenate(epoch)) == list(range(count))


def test_epochs_are_shuffled_differently():
    plan = Plan(100, 100, 0, 2)

    assert list(plan.rows(1)) != list(plan.rows(2))


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=1), st.integers(1, 5), st.integers(1, 400))
def test_dealing_keeps_every_row_and_the_budget(lengths, ranks, budget):
    lengths = np.array(lengths)

    dealt = assign_micro_batches(np.arange(len(lengths)), lengths, ranks, Costs(budget, 20), in_lockstep=True)

    parts = [part for own in dealt for part in own]
    assert [len(own) for own in dealt] == [len(dealt[0])] * ranks
    assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
    assert all(len(part) * lengths[part].max(axis=0).sum() <= budget for part in parts if len(part) > 1)


def test_the_largest_step_holds_the_longest_row():
    lengths = np.full((1000, 1), 10)
    lengths[637] = 300
    plan = Plan(1000, 32, 0, 64)

    assert 637 in plan.rows(plan.largest_step(lengths))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=7), st.integers(1, 100))
def test_no_other_cut_is_cheaper(lengths, call):
    widths = np.array(sorted(lengths, reverse=True))[:, None]

    def cost(cuts):
        return sum(call + (end - start) * widths[start, 0] for start, end in pairwise([0, *cuts, len(widths)]))

    others = (cuts for count in range(len(widths)) for cuts in combinations(range(1, len(widths)), count))
    assert cost(cheapest_cuts(widths, call)) == min(map(cost, others))


def test_ranks_get_equal_work_and_a_gpu_keeps_a_small_batch_whole():
    lengths = np.array([[300], *[[10]] * 30])

    dealt = assign_micro_batches(np.arange(31), lengths, 2, Costs(9999, 128), in_lockstep=False)

    assert [sum(lengths[part].sum() for part in own) for own in dealt] == [300, 300]
    assert [
        len(assign_micro_batches(np.arange(20), lengths, 1, Costs(9999, call), False)[0]) for call in (128, 8192)
    ] == [2, 1]


@pytest.mark.parametrize(("warmup", "warmup_steps"), [(0, 0), (3, 3), (0.25, 5)])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_schedules_match_transformers(schedule, warmup, warmup_steps):
    train = {"lr": 0.1, "schedule": schedule, "warmup": warmup}
    config = Config.model_validate({"model": {"name": "m"}, "data": {"path": "d"}, "train": train})
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
    theirs = hf.get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup_steps, 20)

    for step in range(1, 21):
        assert learning_rate(step, 20, config.train) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()

from unittest import mock

import numpy as np
import pytest
import torch

from safetrain.tasks.core.batch import Batch


def batch_of(lengths):
    return Batch({"input_ids": torch.arange(len(lengths))}, np.arange(len(lengths)), {}, np.array(lengths))


def test_rows_that_are_sorted_by_length_are_split_evenly_by_tokens():
    parts = batch_of([100, 90, 80, 70, 4, 3, 2, 1]).split(2)

    assert [part.tokens for part in parts] == [175, 175]
    assert sorted(torch.cat([part.inputs["input_ids"] for part in parts]).tolist()) == list(range(8))


def test_no_part_is_empty():
    assert [len(part.indices) for part in batch_of([0, 0, 0]).split(8)] == [1, 1, 1]


@pytest.mark.parametrize(("device", "non_blocking"), [("cuda", True), ("mps", False)])
def test_only_cuda_gets_copies_that_do_not_block(device, non_blocking):
    batch = batch_of([1])

    with mock.patch.object(torch.Tensor, "to") as to:
        batch.to(torch.device(device))

    to.assert_called_once_with(torch.device(device), non_blocking=non_blocking)

"""Case E: a forward that asks for its own parameters, under DataParallel."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

import safetrain
from tests.support import models, rows
from tests.support.reference import padded
from tests.support.replicas import on_two_devices, pretend_two_devices


class OwnBert(hf.BertForMaskedLM):
    def forward(self, input_ids, attention_mask, labels):
        mask = attention_mask.to(dtype=next(self.parameters()).dtype, device=self.device)
        assert self.dtype == torch.float32
        assert "bert.embeddings.word_embeddings.weight" in dict(self.named_parameters())
        return super().forward(input_ids, mask, labels=labels)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, inputs, targets, scale=1):
        return nn.functional.mse_loss(scale * self.layer(inputs.to(next(self.parameters()).dtype)), targets)


def xlnet():
    sizes = {"vocab_size": 64, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 8}
    return hf.XLNetForSequenceClassification(hf.XLNetConfig(**sizes, use_mems_eval=False))


def layoutlm():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return hf.LayoutLMForSequenceClassification(hf.LayoutLMConfig(vocab_size=64, **sizes))


# Five rows make unequal parts, and the masked rows have unequal numbers of targets.
CASES = {
    "own": (lambda: OwnBert(models.bert_config()), rows.masked(5)),
    "xlnet": (xlnet, rows.tokenised(5)),
    "layoutlm": (layoutlm, rows.tokenised(5)),
}


@pytest.fixture(
    params=[
        "pretend",
        pytest.param("real", marks=pytest.mark.gpu(count=1)),
        pytest.param("two", marks=pytest.mark.gpu(count=2)),
    ]
)
def wrap(request, monkeypatch):
    """Wraps a module for two replicas: on the CPU, both on one GPU, or on a GPU each."""
    if request.param == "pretend":
        pretend_two_devices(monkeypatch)
        return lambda kind, module: on_two_devices(kind(module))
    return lambda kind, module: kind(module.cuda(), device_ids=[0, 0] if request.param == "real" else [0, 1])


def gradients(module):
    return {
        name: each.grad.cpu() for name, each in module.named_parameters() if each.grad is not None and each.grad.any()
    }


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("how", ["class", "patch"])
def test_stock_replicas_fail_and_ours_match_one_device(wrap, name, how):
    make, data = CASES[name]
    torch.manual_seed(0)
    alone, batch = make().eval(), padded(data)
    model = copy.deepcopy(alone)
    expected = alone(**batch).loss
    expected.backward()
    stock = wrap(nn.DataParallel, model)
    with pytest.raises(StopIteration, match="in replica 0"):
        stock(**batch)

    if how == "class":
        loss = wrap(safetrain.DataParallel, model)(**batch).loss.mean()
    else:
        with safetrain.patch_data_parallel():
            loss = stock(**batch).loss.mean()
        with pytest.raises(StopIteration):
            stock(**batch)
    loss.backward()

    assert loss.item() == pytest.approx(expected.item(), abs=1e-6)
    for key, gradient in gradients(alone).items():
        torch.testing.assert_close(model.get_parameter(key).grad.cpu(), gradient, atol=1e-5, rtol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_a_short_batch_with_a_flag_gives_the_right_gradient(wrap, count):
    alone, inputs, targets = Plain(), torch.randn(count, 3), torch.randn(count, 1)
    model = copy.deepcopy(alone)
    alone(inputs, targets, scale=2).backward()

    wrap(safetrain.DataParallel, model)(inputs, targets, scale=2).mean().backward()

    torch.testing.assert_close(gradients(model), gradients(alone))


def test_a_replica_with_no_targets_adds_nothing(wrap):
    alone, batch = OwnBert(models.bert_config()), padded(rows.masked(4))
    batch["labels"][2:] = -100
    model = copy.deepcopy(alone)

    loss = wrap(safetrain.DataParallel, model)(**batch).loss.mean()
    loss.backward()

    assert loss.item() == pytest.approx(alone(**batch).loss.item(), abs=1e-6)
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())


def test_hidden_states_do_not_pile_up(wrap):
    run = partial(wrap(safetrain.DataParallel, hf.BertModel(models.bert_config())), torch.ones(4, 3, dtype=torch.int64))

    assert [len(run(output_hidden_states=True).hidden_states) for _ in range(3)] == [2, 2, 2]


def test_replicas_run_their_own_forward_after_accelerates_mixed_precision(monkeypatch):
    class Tells(Plain):
        def forward(self, inputs):
            return torch.tensor([getattr(self, "_is_replica", False)])

    AcceleratorState._reset_state(reset_partial_state=True)
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(Tells())
    AcceleratorState._reset_state(reset_partial_state=True)
    pretend_two_devices(monkeypatch)

    assert on_two_devices(nn.DataParallel(model))(torch.ones(2, 3)).tolist() == [False, False]
    assert on_two_devices(safetrain.DataParallel(model))(torch.ones(2, 3)).tolist() == [True, True]

"""DDP overlaps its all-reduce with the backward pass, holds each gradient once, and survives running out of memory."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from safetrain.strategies.ddp import Ddp
from safetrain.training import loop
from tests.support import models, rows

pytestmark = pytest.mark.slow


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.order = []
        self.reduced = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "allreduce" in str(op) and args[0][0].dtype == torch.float32:
            self.order.append("all-reduce")
            self.reduced.add(args[0][0].untyped_storage().data_ptr())
        elif "backward" in str(op):
            self.order.append("backward")
        return op(*args, **kwargs or {})


def record_step_2(rank):
    """Leaves in a file the order of operations in each micro-batch, and where the gradients were after it."""
    run_step = loop.run_step
    accumulate = Ddp.accumulate
    operations = Operations()
    passes = []
    storages = set()

    def recording(strategy, *args):
        operations.order = []
        with operations:
            loss = accumulate(strategy, *args)
        passes.append(operations.order)
        linear = [each for name, each in strategy.model.named_parameters() if "embeddings.weight" not in name]
        storages.update(each.grad.untyped_storage().data_ptr() for each in linear)
        return loss

    def recording_step(job, strategy, step, *args):
        Ddp.accumulate = recording if step == 2 else accumulate
        result = run_step(job, strategy, step, *args)
        record = {"passes": passes, "outside_buckets": len(storages - operations.reduced)}
        Path(f"rank{rank}.json").write_text(json.dumps(record))
        return result

    loop.run_step = recording_step


def test_gradients_accumulate_in_the_buckets_and_are_reduced_during_the_last_backward_pass(on_ranks, tmp_path, reviews):
    config = models.bert_config(hidden_size=256, intermediate_size=512, num_hidden_layers=2)  # Enough for two buckets.
    folder = models.save(tmp_path / "bert", hf.BertModel, config, models.tokenizer())
    command = [f"model={folder}", f"data={reviews}", "train.max_steps=2", "train.micro_batch_tokens=50", "device=cpu"]

    on_ranks(*command, prepare=record_step_2).expect(0)

    for rank in (0, 1):
        record = json.loads(Path(f"rank{rank}.json").read_text())
        *earlier, last = record["passes"]
        assert earlier
        assert not any("all-reduce" in order for order in earlier)
        assert "backward" in last[last.index("all-reduce") :]
        assert record["outside_buckets"] == 0


def use_the_pooler_only_for_rare_rows(rank=None, patch=setattr):
    forward = hf.models.bert.modeling_bert.BertPooler.forward
    model_forward = hf.BertForSequenceClassification.forward

    def classify(model, input_ids, **inputs):
        model.bert.pooler.rare = (input_ids == models.UNKNOWN).any(1, keepdim=True)
        return model_forward(model, input_ids, **inputs)

    def pool(pooler, hidden):
        first = hidden[:, 0]
        return first + forward(pooler, hidden) * pooler.rare if pooler.rare.any() else first

    patch(hf.BertForSequenceClassification, "forward", classify)
    patch(hf.models.bert.modeling_bert.BertPooler, "forward", pool)


def test_a_weight_that_a_step_does_not_use_is_left_alone_as_in_one_process(safetrain, on_ranks, bert, monkeypatch):
    data = rows.tokenised(48)
    data[3]["input_ids"][1] = models.UNKNOWN
    command = [f"model={bert}", f"data={rows.write_jsonl(Path('a.jsonl'), data)}", "data.validation_fraction=0"]
    command += ["train.batch_size=12", "train.micro_batch_tokens=30", "train.optimizer=sgd", "train.lr=0.1"]
    command += ["train.weight_decay=0.5", "checks.dry_run=false", "device=cpu"]
    use_the_pooler_only_for_rare_rows(patch=monkeypatch.setattr)

    two = on_ranks(*command, prepare=use_the_pooler_only_for_rare_rows).expect(0)

    torch.testing.assert_close(two.weights, safetrain(*command).expect(0).weights, atol=1e-6, rtol=0)


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def fail_in_forward(terms):
    fail()


def fail_as_backward_starts(terms):
    terms["labels"].register_hook(fail)
    return terms


def fail_in_the_earliest(kind, terms):
    nodes = {terms["labels"].grad_fn}
    while not nodes >= (parents := {parent for node in nodes for parent, _ in node.next_functions if parent}):
        nodes |= parents
    min((node for node in nodes if kind in node.name()), key=lambda node: node._sequence_nr()).register_prehook(fail)
    return terms


PLACES = [
    fail_in_forward,
    fail_as_backward_starts,
    partial(fail_in_the_earliest, "LayerNorm"),  # Some buckets have been reduced.
    partial(fail_in_the_earliest, "Embedding"),  # All have.
]
# In step n, these ranks fail in that place of their last micro-batch, or of their first.
FAILURES = [(faulty, place, last) for faulty in [(1,), (0, 1)] for place in PLACES for last in (True, False)]


def run_out_of_memory_in_every_step(rank):
    run_step = loop.run_step
    accumulate = Ddp.accumulate
    due = []

    def failing(strategy, compute, batch, totals, last):
        if not due or due[0][1] != last:
            return accumulate(strategy, compute, batch, totals, last)
        place, _ = due.pop()
        return accumulate(strategy, lambda *args: place(compute(*args)), batch, totals, last)

    def failing_step(job, strategy, step, *args):
        faulty, place, last = FAILURES[step - 1]
        due[:] = [(place, last)] if rank in faulty else []
        job.token_budget = 64
        return run_step(job, strategy, step, *args)

    Ddp.accumulate = failing
    loop.run_step = failing_step


def test_the_ranks_recover_wherever_memory_runs_out(safetrain, on_ranks, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = models.bert_config(**sizes, is_decoder=True, add_cross_attention=True)  # Some weights are never used.
    folder = models.save(tmp_path / "bert", hf.BertModel, config, models.tokenizer())
    data = [{"input_ids": [0, *range(5 + n % 40, 11 + n % 40), 2], "labels": n % 2} for n in range(32)]
    command = [f"model={folder}", f"data={rows.write_jsonl(Path('a.jsonl'), data)}", "data.validation_fraction=0"]
    command += [f"train.max_steps={len(FAILURES)}", "train.optimizer=sgd", "train.lr=0.01", "device=cpu"]

    two = on_ranks(*command, prepare=run_out_of_memory_in_every_step).expect(0)

    assert two.codes.count("out-of-memory") == len(FAILURES)
    torch.testing.assert_close(two.weights, safetrain(*command).expect(0).weights, atol=1e-6, rtol=0)

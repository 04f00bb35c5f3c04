"""`optimizer`, `train.freeze` and `train.lr_scale` do what plain torch does, under any strategy and across a resume."""

import signal
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.support import custom_code, faults, rows
from tests.support.reference import train_plainly

OWN = "optimizer._target_=tests.support.custom_code"
DATA = rows.tokenised(24)
STEPS = 5


@pytest.fixture
def job(bert_classifier):
    data = rows.write_jsonl(Path("a.jsonl"), DATA)
    settings = ["data.validation_fraction=0", "train.batch_size=8", f"train.max_steps={STEPS}", "device=cpu"]
    return [f"model={bert_classifier}", f"data={data}", *settings, "checks.dry_run=false"]


def trained_plainly(folder, make_optimizer):
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    train_plainly(model, DATA, 8, STEPS, make_optimizer(model), 1.0)
    return model.state_dict()


def scaled_and_frozen(model, per_call):
    model.bert.embeddings.requires_grad_(False)
    trained = {name: each for name, each in model.named_parameters() if "embeddings" not in name}
    rates = {name: 0.0 if name.endswith("LayerNorm.bias") else 0.5 if "classifier" in name else 0.1 for name in trained}
    groups = [{"params": [trained[name]], "lr": rates[name]} for name in trained]
    return custom_code.SignMomentum(groups, 0.1, 0.8, per_call)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("1 ddp", "1 ddp"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("2 fsdp", "2 zero3"), ("2 zero2", "2 ddp")]),
    ],
)
def test_an_optimizer_of_ones_own_with_scaled_rates_and_frozen_layers(
    safetrain, on_ranks, monkeypatch, job, bert_classifier, first, then
):
    command = [*job, f"{OWN}.SignMomentum", "optimizer.decay=0.8", "optimizer.lr=0.1", "train.freeze=[*.embeddings]"]
    command += ["train.lr_scale={classifier:5}", "train.lr_scale.*LayerNorm.bias=0", "output_dir=out"]
    per_call = int(then != "2 zero3")
    command.append(f"optimizer.per_call={per_call}")
    signalled = faults.SignalAtStep((0,), 2, (signal.SIGTERM,))
    if first == "1 ddp":
        with monkeypatch.context() as patch:
            signalled(0, patch.setattr)
            safetrain(*command).expect(143)
        resumed = safetrain(*command)
    else:
        on_ranks(*command, f"strategy={first.split()[1]}", prepare=signalled).expect(143)
        resumed = on_ranks(*command, f"strategy={then.split()[1]}")

    assert "after step 2" in resumed.expect(0).output
    expected = trained_plainly(bert_classifier, lambda model: scaled_and_frozen(model, per_call))
    torch.testing.assert_close(resumed.weights, expected, atol=1e-6, rtol=0)


def test_arguments_reach_the_built_in_optimizer(safetrain, job, bert_classifier):
    outcome = safetrain(
        *job, "train.optimizer=sgd", "optimizer.momentum=0.9", "optimizer._partial_=true", "train.lr=0.1"
    ).expect(0)

    expected = trained_plainly(bert_classifier, lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    torch.testing.assert_close(outcome.weights, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optimizer.betas=[2,2]", "AdamW cannot be used: ValueError: Invalid beta"),
        ("optimizer.beta=1", "unexpected keyword argument 'beta'"),
        ("optimizer._target_=torch.optim.LBFGS", "LBFGS cannot be used"),
        ("optimizer._target_=torch.nn.Linear", "is not a subclass of Optimizer"),
        ("optimizer=sgd", "fix: train.optimizer=sgd"),
        ("optimizer.lr=0.1 train.lr=0.2", "optimizer.lr is 0.1, and train.lr is 0.2"),
        (f"{OWN}.SignMomentum train.optimizer=sgd", "both name an optimizer"),
        (f"{OWN}.SignMomentum train.weight_decay=0.1", "SignMomentum has no weight decay"),
        (f"{OWN}.Secretive", "so a resumed run would differ"),
        (f"{OWN}.Normalised strategy=fsdp", "Normalised works on whole matrices"),
        (f"{OWN}.SignMomentum strategy=zero3", "strategy=zero3 calls it once for each parameter group"),
        ("train.freeze=[bert.encodr]", "train.freeze has bert.encodr, which matches no parameter"),
        ("train.lr_scale={head:2}", "train.lr_scale has head, which matches no parameter"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(safetrain, job, settings, message):
    assert message in safetrain(*job, *settings.split()).expect(2).output


def test_a_new_head_cannot_be_frozen(safetrain, bert, reviews):
    outcome = safetrain("check", f"model={bert}", f"data={reviews}", "train.freeze=classifier")

    assert "classifier.weight" in outcome.refused("untrained-new-weights")["message"]


def test_patterns_go_by_the_names_without_the_adapter(safetrain, job):
    outcome = safetrain(*job, "adapter=lora", "adapter.merge=true", "train.freeze=[bert.*.attention]").expect(0)

    before = hf.AutoModelForSequenceClassification.from_pretrained(outcome.config["model"]["name"]).state_dict()
    changed = [name for name, weight in outcome.weights.items() if not weight.equal(before[name])]
    assert "bert.encoder.layer.0.output.dense.weight" in changed
    assert not any("attention" in name for name in changed)

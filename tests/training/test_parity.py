"""The layout does not change the step, and the dry run leaves no trace."""

from functools import partial

import pytest
import torch
import transformers as hf

from tests.support import models, rows
from tests.support.faults import write_into_layer_outputs
from tests.support.reference import padded, train_plainly
from tests.support.replicas import pretend_two_devices

# 25 rows in steps of 8 leave a last step of one row, fewer than there are ranks.
ROWS, BATCH, STEPS, CLIP = 25, 8, 6, 0.2
RATES = {"sgd": 0.5, "adamw": 1e-3}
SPLIT = "train.micro_batch_tokens=30"
SHARDED = ["fsdp", "zero1", "zero2", "zero3"]
# Tiny weights would otherwise never be sharded.
SHARD_ALL = '{"zero_optimization": {"stage3_param_persistence_threshold": 0}}'
LAYOUTS = [
    pytest.param("ddp", 1, [], id="one process"),
    pytest.param("ddp", 1, [SPLIT, "train.gradient_checkpointing=true"], id="micro-batches"),
    pytest.param("dp", 1, [SPLIT], id="dp"),
    *(pytest.param(name, 2, [SPLIT], id=name, marks=pytest.mark.slow) for name in ["ddp", *SHARDED]),
]


@pytest.fixture
def under(safetrain, on_ranks, monkeypatch, tmp_path):
    """Runs the command under a strategy."""

    def run(strategy, ranks, *args):
        settings = [f"strategy={strategy}", *args]
        if strategy == "dp":
            pretend_two_devices(monkeypatch)
        if strategy == "zero3":
            (tmp_path / "zero.json").write_text(SHARD_ALL)
            settings.append("strategy.deepspeed_config=zero.json")
        if ranks == 1 and strategy not in SHARDED:
            return safetrain(*settings, *(["device=cpu"] if strategy == "dp" else []))
        return on_ranks(*settings, "device=cpu", ranks=ranks)

    return run


@pytest.mark.parametrize("optimizer", list(RATES))
@pytest.mark.parametrize("task", ["classifier", "tokens"])
@pytest.mark.parametrize(("strategy", "ranks", "layout"), LAYOUTS)
def test_every_layout_matches_plain_torch(under, request, tmp_path, strategy, ranks, layout, task, optimizer):
    fixture, auto_class, make = {
        "classifier": ("bert_classifier", hf.AutoModelForSequenceClassification, rows.tokenised),
        "tokens": ("roberta", hf.AutoModelForMaskedLM, rows.masked),
    }[task]
    folder, data, held_out = request.getfixturevalue(fixture), make(ROWS), make(11, seed=1)
    model = auto_class.from_pretrained(folder)
    plain = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer]
    losses, norms = train_plainly(
        model, data, BATCH, STEPS, plain(model.parameters(), RATES[optimizer], weight_decay=0), CLIP
    )
    batch = padded(held_out)
    scored = model.eval()(**batch)
    hits = (scored.logits.argmax(-1) == batch["labels"]).sum() / (batch["labels"] >= 0).sum()

    outcome = under(
        strategy,
        ranks,
        f"model={folder}",
        f"data={rows.write_jsonl(tmp_path / 'train.jsonl', data)}",
        f"data.validation={rows.write_jsonl(tmp_path / 'validation.jsonl', held_out)}",
        *(f"train.batch_size={BATCH}", f"train.max_steps={STEPS}", f"train.max_grad_norm={CLIP}"),
        *(f"train.optimizer={optimizer}", f"train.lr={RATES[optimizer]}", "train.precision=fp32", *layout),
    ).expect(0)

    assert max(norms) > CLIP
    assert [step["loss"] for step in outcome.steps] == pytest.approx(losses, abs=1e-5)
    assert [step["grad_norm"] for step in outcome.steps] == pytest.approx(norms, abs=1e-5)
    assert sum(step["tokens"] for step in outcome.steps[:4]) == sum(len(row["input_ids"]) for row in data)
    metrics = outcome.report["metrics"]["validation"]
    assert (metrics["loss"], metrics["accuracy"]) == pytest.approx((scored.loss.item(), hits.item()), abs=1e-5)
    if optimizer == "sgd":  # Adam turns the rounding in a gradient that should be zero into a full step.
        exported = auto_class.from_pretrained(outcome.folder / "model").state_dict()
        torch.testing.assert_close(exported, model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "strategy"),
    [("classification", "ddp"), ("masked_lm", "ddp"), *(("seq2seq", name) for name in ("ddp", "fsdp", "zero3"))],
)
def test_two_ranks_match_one_on_raw_text(safetrain, under, bert, marian, tmp_path, task, strategy):
    """New heads, masking, the held-out split and generation must not depend on the ranks either."""
    data = rows.write_jsonl(tmp_path / "train.jsonl", rows.pairs(50) if task == "seq2seq" else rows.labelled(50))
    command = [f"model={marian if task == 'seq2seq' else bert}", f"data={data}", f"task={task}", "device=cpu"]
    command += ["train.batch_size=11", "train.epochs=2", "train.lr=1e-3"]

    one, two = safetrain(*command).expect(0), under(strategy, 2, *command, SPLIT).expect(0)

    assert one.report["splits"]["train"]["rows"] == 45
    assert [s["loss"] for s in two.steps] == pytest.approx([s["loss"] for s in one.steps], abs=1e-5)
    assert [s["tokens"] for s in two.steps] == [s["tokens"] for s in one.steps]
    assert two.report["metrics"]["validation"] == pytest.approx(one.report["metrics"]["validation"], rel=1e-5)


@pytest.mark.slow
def test_fsdp_survives_an_in_place_operation_on_a_layers_output(safetrain, on_ranks, bert, reviews):
    command = [f"model={bert}", f"data={reviews}", "train.optimizer=sgd", "train.lr=0.5", "device=cpu"]

    sharded = on_ranks(*command, "strategy=fsdp", prepare=write_into_layer_outputs).expect(0)

    torch.testing.assert_close(sharded.weights, safetrain(*command).weights, atol=1e-5, rtol=0)
    assert "Warning" not in sharded.output


@pytest.mark.slow
@pytest.mark.parametrize("strategy", SHARDED)
def test_offload_checkpointing_decay_and_a_frozen_backbone_change_nothing(safetrain, under, bert, reviews, strategy):
    command = [
        f"model={bert}",
        f"data={reviews}",
        "train.optimizer=sgd",
        "train.lr=0.5",
        "train.weight_decay=0.1",
        SPLIT,
    ]
    command += ["train.max_grad_norm=0", "train.epochs=1", "device=cpu"]

    for extra in (["train.gradient_checkpointing=true"], ["adapter=head"]):
        plain = safetrain(*command, *extra).expect(0)
        sharded = under(strategy, 2, *command, *extra, "strategy.offload=true").expect(0)

        torch.testing.assert_close(sharded.weights, plain.weights, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "ranks"), [("dp", 1), ("ddp", 2), ("zero2", 1), *((name, 2) for name in SHARDED)])
def test_bf16_follows_fp32_and_keeps_an_fp32_copy(safetrain, under, roberta, reviews, strategy, ranks):
    """Updates this small vanish in bf16 weights, so the export matches only if they were made in fp32."""
    command = [f"model={roberta}", f"data={reviews}", "task=masked_lm", "train.optimizer=sgd", "train.lr=1e-3", SPLIT]
    command += ["train.gradient_checkpointing=true", "device=cpu"]
    full = safetrain(*command).expect(0)

    half = under(strategy, ranks, *command, "train.precision=bf16").expect(0)

    losses = [[step["loss"] for step in outcome.steps] for outcome in (half, full)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert losses[0] != pytest.approx(losses[1], abs=1e-5)
    torch.testing.assert_close(half.weights, full.weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("task", "strategy", "ranks"),
    [
        ("classification", "ddp", 1),
        ("masked_lm", "ddp", 1),
        *(
            pytest.param("classification", name, 2, marks=pytest.mark.slow)
            for name in ("ddp", "fsdp", "zero2", "zero3")
        ),
    ],
)
def test_training_after_the_dry_run_is_bit_identical(under, bert, reviews, task, strategy, ranks):
    run = partial(under, strategy, ranks)
    command = [f"model={bert}", f"data={reviews}", f"task={task}", "train.batch_size=8", "train.lr=1e-2"]
    command += ["train.epochs=2", "train.weight_decay=0.1", *models.DROPOUT]

    rehearsed, direct = run(*command).expect(0), run(*command, "checks.dry_run=false").expect(0)

    assert [rank["dry_run"] for rank in rehearsed.report["ranks"]] == ["passed"] * ranks
    assert [rank["dry_run"] for rank in direct.report["ranks"]] == ["not run"] * ranks
    assert direct.report["checks_not_run"] == [{"check": "dry run", "reason": "checks.dry_run=false"}]
    assert [step["loss"] for step in rehearsed.steps] == [step["loss"] for step in direct.steps]
    torch.testing.assert_close(rehearsed.weights, direct.weights, atol=0, rtol=0)


def test_the_seed_changes_the_run(safetrain, bert, reviews):
    first, second = (safetrain(f"model={bert}", f"data={reviews}", f"train.seed={seed}") for seed in (0, 1))

    assert first.steps[0]["loss"] != second.steps[0]["loss"]

"""A user's own task and callback, from examples/, on two ranks and across a resume."""

import ast
import json
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers as hf

from safetrain import SafetrainError, Task
from tests.support import custom_code, faults, rows

EXAMPLES = Path(__file__).parents[2] / "examples"
TASK = "task=custom_task.PairwiseRanking"
OWN = "tests.support.custom_code"


def preferences(count):
    rng = random.Random(0)
    return [
        {
            "prompt": rows.sentence(rng, 4),
            "chosen": f"w0 {rows.sentence(rng, 6)}",
            "rejected": f"w1 {rows.sentence(rng, 6)}",
        }
        for _ in range(count)
    ]


@pytest.fixture
def job(bert):
    for name in ("custom_task.py", "custom_callback.py"):
        shutil.copy(EXAMPLES / name, ".")
    path = rows.write_jsonl(Path("pairs.jsonl"), preferences(60))
    return [f"model={bert}", f"data={path}", TASK, "train.batch_size=18", "train.lr=0.01", "device=cpu"]


@pytest.mark.parametrize("name", ["custom_task.py", "custom_callback.py"])
def test_an_example_is_short_and_imports_only_safetrain(name):
    text = (EXAMPLES / name).read_text()
    imports = [ast.unparse(node) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]

    assert imports == ["import safetrain"]
    assert len(text.splitlines()) < 80


def test_the_task_learns_and_scores_as_plain_transformers_does(safetrain, job):
    trained = safetrain(*job, "train.epochs=8", "eval.metric=regret", "eval.keep_best=true").expect(0)
    use = [f"model={trained.model}", "data=pairs.jsonl", "device=cpu"]
    assert f"fix: {TASK}" in safetrain("predict", *use).expect(2).output

    predicted = safetrain("predict", *use, TASK).expect(0).predictions

    model = hf.AutoModelForSequenceClassification.from_pretrained(trained.model)
    tokenizer = hf.AutoTokenizer.from_pretrained(trained.model)
    row = preferences(1)[0]
    chosen, rejected = (
        model(torch.tensor([tokenizer(row["prompt"], row[side])["input_ids"]])).logits.item()
        for side in ("chosen", "rejected")
    )
    assert predicted[0]["prediction"] == pytest.approx(chosen - rejected, abs=1e-4)
    regrets = [line["regret"] for line in trained.lines("metrics.jsonl") if "split" in line]
    assert trained.report["metrics"]["validation"]["regret"] == min(regrets)
    assert safetrain("eval", *use, TASK).expect(0).report["metrics"]["test"]["accuracy"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_the_examples_run_on_two_ranks_and_resume(safetrain, on_ranks, job, strategy):
    command = [*job, "train.epochs=12"]
    command.append("callbacks=[{_target_:custom_callback.StopAtLoss,target:0.65}]")
    whole = safetrain(*command).expect(0)
    assert 4 < len(whole.steps) < whole.report["steps"]["planned"]
    command += [f"strategy={strategy}", "output_dir=out"]
    on_ranks(*command, prepare=faults.SignalAfterStep((1,), 4, signal.SIGTERM)).expect(143)

    resumed = on_ranks(*command).expect(0)

    assert "after step 4" in resumed.output
    assert [step["loss"] for step in resumed.steps] == pytest.approx([step["loss"] for step in whole.steps], abs=1e-4)
    averages = [float(run.output.split("the average loss was ")[1].split()[0]) for run in (resumed, whole)]
    assert averages[0] == pytest.approx(averages[1], abs=1e-4)
    assert "already finished" in on_ranks(*command).expect(0).output


def test_a_row_that_the_task_refuses_is_named(safetrain, job):
    data = preferences(60)
    data[9]["rejected"] = data[9]["chosen"]
    rows.write_jsonl(Path("pairs.jsonl"), data)

    [example] = safetrain("prepare", *job).refused("malformed-row")["examples"]

    assert (example["line"], example["detail"]) == (10, "ValueError: chosen and rejected are the same")


def test_every_sequence_of_a_row_is_checked_against_the_models_limits(safetrain, bert):
    data = rows.pairs(20)
    data[3]["target"] = "w9 " * 40
    command = [f"model={bert}", f"data={rows.write_jsonl(Path('a.jsonl'), data)}", f"task={OWN}.InBatchNegatives"]

    [example] = safetrain("prepare", *command).refused("sequence-too-long")["examples"]

    assert (example["line"], example["column"]) == (4, "target_input_ids")


@pytest.mark.parametrize(
    "strategy", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "fsdp", "zero3"))]
)
def test_a_loss_may_couple_the_rows_of_a_whole_step(safetrain, on_ranks, bert, strategy):
    data = rows.pairs(11)
    model = hf.AutoModel.from_pretrained(bert)
    tokenizer = hf.AutoTokenizer.from_pretrained(bert)
    sides = [tokenizer([row[name] for row in data], padding=True, return_tensors="pt") for name in ("source", "target")]
    loss = custom_code.in_batch_losses(torch.stack([model(**side).last_hidden_state[:, 1] for side in sides], 1)).mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    command = [f"model={bert}", f"data={rows.write_jsonl(Path('a.jsonl'), data)}", f"task={OWN}.InBatchNegatives"]
    command += ["data.validation=a.jsonl", "train.max_steps=1", "train.optimizer=sgd", "train.lr=0.01"]
    command += ["train.max_grad_norm=0", "train.micro_batch_tokens=50", "device=cpu"]

    outcome = (on_ranks(*command, f"strategy={strategy}") if strategy else safetrain(*command)).expect(0)

    assert outcome.steps[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(outcome.weights, model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_callback_on_any_rank_stops_all(on_ranks, bert, reviews):
    outcome = on_ranks(f"model={bert}", f"data={reviews}", f"callbacks={OWN}.StopOnTheLastRank", "device=cpu").expect(0)

    assert outcome.report["steps"] == {"planned": 6, "done": 2, "exported": 2}
    assert outcome.output.count("validation at step 2") == 1


@pytest.mark.slow
def test_a_sweep_ranks_by_the_tasks_own_direction(safetrain, job):
    command = [*job, "train.lr=0,0.02", "eval.metric=regret", "output_dir=sweep"]

    safetrain("-m", *(each for each in command if each != "train.lr=0.01")).expect(0)

    sweep = json.loads(Path("sweep/sweep.json").read_text())
    assert sweep["best"] == min(sweep["trials"], key=lambda trial: trial["objective"])["trial"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"callbacks={OWN}.Unsaveable", "the state of Unsaveable cannot be saved"),
        ("callbacks=custom_callback.StopAtLoss", "missing 1 required positional argument: 'target'"),
        ("callbacks=[custom_task.PairwiseRanking]", "is not a subclass of Callback"),
        ("task=custom_callback.StopAtLoss", "is not a subclass of Task"),
        ("task=safetrain.Task", "has no auto_class"),
        (f"callbacks={OWN}.TrainersEvents", "TrainersEvents.on_epoch_end would never be called"),
        ("task=ranking", "or module.Class"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(safetrain, job, setting, message):
    assert message in safetrain(*job, setting).expect(2).output


def test_a_task_may_not_hold_weights_that_would_never_be_trained(safetrain, bert):
    path = rows.write_jsonl(Path("a.jsonl"), rows.pairs(20))

    outcome = safetrain(f"model={bert}", f"data={path}", f"task={OWN}.TaskWithLayer").expect(2)

    assert "TaskWithLayer.head has weights" in outcome.output


def test_a_task_may_not_replace_an_internal_method_by_accident():
    with pytest.raises(SafetrainError, match=r"Mine\.score has a name that safetrain\.Task uses"):
        type("Mine", (Task,), {"score": lambda self: 0})


def test_the_cache_follows_whatever_encode_row_depends_on(safetrain, bert):
    path = rows.write_jsonl(Path("a.jsonl"), rows.pairs(20))
    for prefix in ("w7 w7", "w8 w8"):
        Path("prefix.txt").write_text(prefix)

        outcome = safetrain("prepare", f"model={bert}", f"data={path}", f"task={OWN}.TaskWithPrefix").expect(0)

        assert prefix in outcome.report["example"]


def test_a_callback_that_unfreezes_is_not_ignored(safetrain, bert, reviews):
    outcome = safetrain(f"model={bert}", f"data={reviews}", "train.freeze=[bert]", f"callbacks={OWN}.Unfreeze")

    assert "was unfrozen after the optimizer was built" in outcome.expect(2).output

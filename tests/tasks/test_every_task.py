"""What holds for all tasks alike, from the file to the predictions."""

import json
import re

import numpy as np
import pytest
import torch

from tests.support.jobs import COMPOSITE, JOBS

SHORT = [
    "train.batch_size=7",
    "train.max_steps=4",
    "train.lr=1e-2",
    "generate.max_new_tokens=4",
    "train.precision=fp32",
]
ADAPTERS = {
    "none": [],
    "head": ["adapter=head"],
    "lora": ["adapter=lora"],
    "merged": ["adapter=lora", "adapter.merge=true"],
}


def assert_has_intervals_and_baselines(report):
    for name, value in report["metrics"]["validation"].items():
        low, high = report["intervals"]["validation"][name]
        assert low - 1e-9 <= value <= high + 1e-9, name
    assert np.ptp(report["intervals"]["validation"]["loss"]) > 0
    assert any(report["headline"] in own for own in report["baselines"]["validation"].values())


def output_of_card(folder, capsys, monkeypatch):
    """Runs the model card's code as it stands."""
    [code] = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code, {})
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "adapter"),
    [(task, adapter) for task in JOBS for adapter in (("none", "lora") if task in COMPOSITE else ADAPTERS)],
)
@pytest.mark.slow
def test_the_export_scores_as_training_did_and_predicts_as_plain_transformers_does(
    safetrain, request, capsys, monkeypatch, task, adapter
):
    job = JOBS[task]
    path, inputs = job.write()
    command = [f"model={request.getfixturevalue(job.fixture)}", f"data={path}", f"data.validation={path}"]

    trained = safetrain(*command, *job.settings, *SHORT, *ADAPTERS[adapter], "checks.dry_run=false").expect(0)
    scored = safetrain("eval", f"model={trained.model}", f"data={path}", "train.precision=fp32").expect(0)
    predicted = safetrain("predict", f"model={trained.model}", f"data={path}", "train.precision=fp32").expect(0)

    assert trained.report["task"] == scored.report["task"] == predicted.report["task"] == task.partition("-")[0]
    assert (trained.model / "adapter_config.json").exists() == (adapter == "lora")
    assert scored.report["metrics"]["test"] == pytest.approx(trained.report["metrics"]["validation"], rel=1e-4)
    assert_has_intervals_and_baselines(trained.report)
    assert output_of_card(trained.model, capsys, monkeypatch)
    assert [line["row"] for line in predicted.predictions] == list(range(len(inputs)))
    for line, (prediction, score) in zip(predicted.predictions, job.plainly(trained.model, inputs), strict=True):
        assert (line["prediction"], line["score"]) == (
            pytest.approx(prediction, abs=1e-4),
            pytest.approx(score, abs=1e-4),
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "layout"),
    [
        *((task, "") for task in JOBS),
        ("classification", "train.class_weights=[1,5,0.2]"),
        ("causal_lm", "adapter=lora strategy=fsdp"),
        ("causal_lm", "adapter=lora adapter.merge=true strategy=zero3"),
        ("token_classification", "adapter=lora strategy=zero2 eval.keep_best=true eval.every=1 eval.metric=recall"),
        ("image_classification", "adapter=head strategy=fsdp eval.keep_best=true eval.every=1 eval.metric=accuracy"),
    ],
)
def test_two_ranks_match_one(safetrain, on_ranks, request, task, layout):
    job = JOBS[task]
    path, _ = job.write()
    command = [f"model={request.getfixturevalue(job.fixture)}", f"data={path}", *SHORT, "train.optimizer=sgd"]
    command += ["device=cpu", "data.validation_fraction=0.2", *job.settings, *layout.split()]

    one = safetrain(*command, "strategy=ddp", "checks.dry_run=false").expect(0)
    two = on_ranks(*command, "train.micro_batch_tokens=40").expect(0)

    for name in ("loss", "grad_norm", "tokens"):
        assert [step[name] for step in two.steps] == pytest.approx(
            [step[name] for step in one.steps], rel=1e-5, abs=1e-5
        )
    assert two.report["metrics"]["validation"] == pytest.approx(one.report["metrics"]["validation"], rel=1e-4)
    for name, scores in one.report["baselines"]["validation"].items():
        assert two.report["baselines"]["validation"][name] == pytest.approx(scores, rel=1e-4)
    assert two.report["intervals"]["validation"]["loss"] == pytest.approx(
        one.report["intervals"]["validation"]["loss"], rel=1e-3
    )
    assert two.report["steps"] == one.report["steps"]
    scored = [
        safetrain("eval", f"model={run.model}", f"data={path}", "device=cpu").report["metrics"] for run in (one, two)
    ]
    assert scored[1]["test"]["loss"] == pytest.approx(scored[0]["test"]["loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "strategy"), [("question_answering", "ddp"), ("causal_lm", "fsdp")])
def test_two_ranks_predict_as_one_does(safetrain, on_ranks, request, task, strategy):
    path, _ = JOBS[task].write()
    trained = safetrain(f"model={request.getfixturevalue(JOBS[task].fixture)}", f"data={path}", *SHORT).expect(0)
    command = ["predict", f"model={trained.model}", f"data={path}", "device=cpu"]

    one, two = (
        safetrain(*command).expect(0),
        on_ranks(*command, f"strategy={strategy}", "train.micro_batch_tokens=99").expect(0),
    )

    assert [line["prediction"] for line in two.predictions] == [line["prediction"] for line in one.predictions]


@pytest.mark.slow
@pytest.mark.parametrize("task", COMPOSITE)
def test_fsdp_in_small_passes_gives_the_weights_of_one_process_and_a_run_resumes_to_the_same_bits(
    safetrain, on_ranks, request, task
):
    job = JOBS[task]
    command = [f"model={request.getfixturevalue(job.fixture)}", f"data={job.write()[0]}", *job.settings, *SHORT]
    command += ["train.optimizer=sgd", "optimizer.momentum=0.5", "checkpoint.every=2", "checks.dry_run=false"]

    whole = safetrain(*command).expect(0)
    resumed = safetrain(*command, f"resume={whole.folder}/checkpoints/step-00000002", "data.cache_dir=empty").expect(0)
    sharded = on_ranks(*command, "strategy=fsdp", "train.micro_batch_tokens=60").expect(0)

    assert "after step 2" in resumed.output
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)
    torch.testing.assert_close(sharded.weights, whole.weights, atol=1e-5, rtol=0)
    assert "fast-path-off" not in whole.codes + sharded.codes
    assert json.loads((safetrain("plan", *command).expect(0).folder / "plan.json").read_text())["configured"]["fits"]

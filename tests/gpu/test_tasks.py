"""Every task, adapter and command on CUDA."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.support import gpu_faults, models
from tests.support.jobs import JOBS
from tests.support.machines import REFERENCE

SHORT = ["train.batch_size=7", "train.max_steps=3", "train.lr=1e-2", "train.optimizer=sgd", "generate.max_new_tokens=4"]


@pytest.fixture
def job_of(request):
    def make(task):
        path, _ = JOBS[task].write()
        model = request.getfixturevalue(JOBS[task].fixture)
        return [f"model={model}", f"data={path}", "data.validation_fraction=0.2", *JOBS[task].settings, *SHORT], path

    return make


def losses(outcome):
    return [step["loss"] for step in outcome.expect(0).steps]


@pytest.mark.parametrize("task", JOBS)
def test_training_scoring_and_predicting_follow_the_cpu(safetrain, on_gpus, job_of, task):
    command, path = job_of(task)
    # CUDA has no deterministic kernel for the gradient of CTC.
    exact = ["train.precision=fp32", f"train.deterministic={task != 'speech_to_text-ctc'}"]
    # cuDNN runs convolutions in TF32.
    tolerance = 1e-3 if any(medium in task for medium in ("image", "audio", "speech")) else 1e-5

    trained = on_gpus(*command, *exact, "train.micro_batch_tokens=60")

    reference = safetrain(*command, *REFERENCE)
    assert losses(trained) == pytest.approx(losses(reference), rel=tolerance, abs=tolerance)
    scores = [run.report["metrics"]["validation"] for run in (trained, reference)]
    assert scores[0] == pytest.approx(scores[1], rel=10 * tolerance)
    use = [f"model={trained.model}", f"data={path}"]
    scored = on_gpus("eval", *use, *exact, ranks=None).expect(0).report["metrics"]["test"]
    assert scored == pytest.approx(safetrain("eval", *use, "device=cpu").report["metrics"]["test"], rel=10 * tolerance)
    predicted = on_gpus("predict", *use, *exact, ranks=None).expect(0).predictions
    for line, expected in zip(predicted, safetrain("predict", *use, "device=cpu").predictions, strict=True):
        assert line["prediction"] == pytest.approx(expected["prediction"], abs=1e-4)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("classification", "adapter=head train.class_weights=balanced"),
        ("multilabel", "adapter=lora"),
        ("regression", "strategy=zero2"),
        ("token_classification", "adapter=lora strategy=zero1 eval.keep_best=true eval.every=1 eval.metric=recall"),
        ("question_answering", "strategy=fsdp"),
        ("causal_lm", "adapter=lora train.gradient_checkpointing=true"),
        ("causal_lm", "adapter=lora strategy=fsdp"),
        ("causal_lm", "adapter=lora adapter.merge=true strategy=zero3"),
        ("image_classification", "strategy=zero3"),
        ("audio_classification", "strategy=fsdp"),
        ("preference", "strategy=zero3"),
        ("embedding", "strategy=fsdp"),
    ],
)
def test_adapters_and_strategies_in_bf16_follow_the_cpu(safetrain, on_gpus, job_of, task, settings):
    command = [*job_of(task)[0], *settings.split()]

    trained = on_gpus(*command)

    assert losses(trained) == pytest.approx(losses(safetrain(*command, *REFERENCE, "strategy=ddp")), rel=0.05)
    assert trained.config["train"]["precision"] == "bf16"
    assert "fast-path-off" not in trained.codes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        # A first pass waits for its results, and CTC and vision-language models read their inputs' values.
        *(
            (task, "")
            for task in JOBS
            if task not in ("preference-kto", "embedding", "speech_to_text-ctc", "image_text_to_text")
        ),
        ("classification", "train.class_weights=balanced train.precision=fp16"),
        ("causal_lm", "strategy=fsdp adapter=lora"),
    ],
)
def test_a_step_waits_for_the_gpu_at_most_twice(on_simulated_gpus, job_of, task, settings):
    budget = 2 if task == "image_classification" else 20
    command = [*job_of(task)[0], "train.batch_size=10", f"train.micro_batch_tokens={budget}", "eval.every=9"]

    on_simulated_gpus(*command, *settings.split(), "checks.dry_run=false", prepare=gpu_faults.count_syncs).expect(0)

    for rank in (0, 1):
        record = json.loads(Path(f"syncs{rank}.json").read_text())
        assert record["micro_batches"] > 1
        if task == "speech_to_text":
            # In each pass, Whisper's decoder asks whether its positions are those of packed rows.
            [place] = [each for each in record["syncs"] if "transformers/masking_utils.py" in each]
            assert record["syncs"].pop(place) == record["micro_batches"]
        assert 0 < sum(record["syncs"].values()) <= 2, record["syncs"]


@pytest.mark.slow
def test_the_simulator_notices_a_tensor_left_on_the_cpu(on_simulated_gpus, job_of):
    outcome = on_simulated_gpus(*job_of("classification")[0], ranks=None, prepare=gpu_faults.leave_labels_on_the_cpu)

    assert "Expected all tensors to be on the same device" in outcome.refused("dry-run-failed")["message"]


def test_a_frozen_backbone_stays_in_its_checkpoints_bf16(safetrain, on_gpus, tmp_path):
    config = models.llama_config()
    folder = models.save(tmp_path / "half", lambda _: hf.LlamaForCausalLM(config).bfloat16(), config, models.letters())
    command = [f"model={folder}", f"data={JOBS['causal_lm'].write()[0]}", *SHORT, "adapter=lora", "adapter.merge=true"]

    trained = on_gpus(*command)

    assert losses(trained) == pytest.approx(losses(safetrain(*command, *REFERENCE)), rel=0.05)
    assert {weight.dtype for weight in trained.weights.values()} == {torch.float32}


@pytest.mark.parametrize("settings", ["adapter=none", "adapter=lora", "adapter=lora strategy=fsdp"])
def test_the_best_weights_are_exported_and_a_checkpoint_is_trained_on(safetrain, on_gpus, job_of, settings):
    command, _ = job_of("classification")
    best = ["eval.keep_best=true", "eval.every=1", "train.precision=fp32", *settings.split()]

    trained = on_gpus(*command, *best).expect(0)
    further = [f"model={max((trained.folder / 'checkpoints').iterdir())}", *command[1:], *best]

    runs = (trained, safetrain(*command, *best, *REFERENCE, "strategy=ddp"))
    torch.testing.assert_close(*(run.adapter_weights if "lora" in settings else run.weights for run in runs))
    assert losses(on_gpus(*further)) == pytest.approx(losses(safetrain(*further, *REFERENCE, "strategy=ddp")))


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_an_audit_follows_the_cpu(safetrain, on_gpus, job_of, strategy):
    command = ["audit", *job_of("token_classification")[0], "audit.folds=2", "train.precision=fp32"]

    runs = on_gpus(*command, f"strategy={strategy}").expect(0), safetrain(*command, *REFERENCE)

    found, expected = ([each["score"] for each in run.report["suspects"]] for run in runs)
    assert found == pytest.approx(expected, abs=1e-4)


def test_sampled_answers_repeat(on_gpus, job_of):
    command = ["predict", *job_of("causal_lm")[0][:2], "generate.max_new_tokens=4", "generate.temperature=2"]

    first, second = (on_gpus(*command, ranks=None).expect(0).predictions for _ in range(2))

    assert first == second
    assert len({line["prediction"] for line in first}) > 10

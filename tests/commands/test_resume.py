"""A run is never lost."""

import errno
import json
import re
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from benchmarks import crashes
from safetrain.cli.main import main
from safetrain.commands import train
from safetrain.commands.reporting.lock import FolderLock
from safetrain.tasks.core.base import BaseTask
from safetrain.training import loop
from safetrain.training.checkpoint import durable
from tests.support import faults, models, rows
from tests.support.outcome import Outcome

STORED = Path(__file__).parents[1] / "stored" / "format-1"
STEPS = 12
pytestmark = pytest.mark.slow


@pytest.fixture
def job(bert, reviews):
    """Three epochs of four steps."""
    settings = ["train.batch_size=14", "train.lr=1e-2", "checkpoint.every=2", "checks.dry_run=false", "device=cpu"]
    return [f"model={bert}", f"data={reviews}", *settings]


@pytest.fixture
def injected(safetrain, monkeypatch):
    """Runs the command in this process, with a fault."""

    def run(fault, *command):
        with monkeypatch.context() as patch:
            fault(0, patch.setattr)
            return safetrain(*command)

    return run


@pytest.fixture
def interrupted(injected, job):
    return injected(faults.SignalAtStep((0,), 7, (signal.SIGTERM,)), *job, "output_dir=out").expect(143)


def history(outcome):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in outcome.lines("metrics.jsonl")]


def assert_identical(outcome, expected):
    files = [next(each.model.glob("*.safetensors")).read_bytes() for each in (outcome.expect(0), expected.expect(0))]
    assert files[0] == files[1]
    assert history(outcome) == history(expected)


def saved_steps(outcome):
    return [int(path.name[5:]) for path in sorted((outcome.folder / "checkpoints").iterdir())]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (1, "adapter=lora adapter.dropout=0.2"),
        (2, ""),
        (2, "strategy=fsdp"),
        (2, "strategy=zero2"),
        (2, "strategy=zero3"),
        (2, "strategy=zero3 train.precision=bf16"),
    ],
)
def test_a_run_that_is_killed_in_its_second_epoch_ends_bit_identical(arguments, on_ranks, job, ranks, layout):
    command = [*job, *models.DROPOUT, *layout.split()]
    statuses, _ = crashes.run_ranks(
        arguments([*command, "output_dir=out"])[0], ranks, faults.SignalAtStep((ranks - 1,), 8)
    )
    assert statuses[-1] == -signal.SIGKILL

    resumed = on_ranks(*command, "output_dir=out", ranks=ranks)

    assert "after step 6" in resumed.output
    assert_identical(resumed, on_ranks(*command, ranks=ranks))


@pytest.mark.parametrize(
    ("first", "then"),
    [("2 ddp", "1 ddp"), ("1 ddp", "2 fsdp"), ("2 fsdp", "1 dp"), ("2 zero3", "1 ddp"), ("1 ddp", "2 zero2")],
)
def test_a_signal_to_one_rank_saves_a_run_that_another_layout_resumes(safetrain, on_ranks, job, first, then):
    (before, old), (after, new) = first.split(), then.split()
    fault = faults.SignalAtStep((int(before) - 1,), 5, (signal.SIGUSR1,))
    stopped = on_ranks(*job, f"strategy={old}", "output_dir=out", ranks=int(before), prepare=fault)
    assert saved_steps(stopped.expect(128 + signal.SIGUSR1)) == [4, 5]

    resumed, whole = on_ranks(*job, f"strategy={new}", "output_dir=out", ranks=int(after)).expect(0), safetrain(*job)

    assert [step["loss"] for step in resumed.steps] == pytest.approx([step["loss"] for step in whole.steps], abs=1e-5)
    # Attention's key bias has no gradient but rounding, which Adam scales up.
    compared = [
        {name: each for name, each in run.weights.items() if "key.bias" not in name} for run in (resumed, whole)
    ]
    torch.testing.assert_close(*compared, atol=1e-5, rtol=0)


def test_a_few_of_the_benchmarks_kills(tmp_path):
    assert [same for _, _, same in crashes.trials(tmp_path, [0, 1, 6])] == [True] * 3


def test_a_kill_before_any_file_operation_of_a_save_loses_nothing(safetrain, job, monkeypatch):
    command, plain, copies = [*job, *models.DROPOUT, "train.max_steps=4", "checkpoint.keep=1"], loop.run_step, []

    def as_a_kill_would_leave_it(operation):
        copies.append(shutil.copytree("out", f"copy{len(copies)}"))

    def run_step(job, strategy, step, *args):
        stops.extend([faults.on_file_operations("out", as_a_kill_would_leave_it)] if step == 4 else [])
        return plain(job, strategy, step, *args)

    stops = []
    with monkeypatch.context() as patch:
        patch.setattr(loop, "run_step", run_step)
        whole = safetrain(*command, "output_dir=out")
        stops[0]()

    assert len(copies) > 15
    for copy in copies:
        resumed = safetrain(*command, f"output_dir={copy}")
        assert_identical(resumed, whole)
        assert resumed.codes == []
        assert not list(Path(copy).rglob(".safetrain*"))


@pytest.mark.parametrize("settings", ["train.optimizer=adafactor", "eval.keep_best=true eval.every=3 train.lr=0.3"])
def test_the_printed_command_resumes_exactly(safetrain, injected, job, settings, capsys):
    command = [*job, *models.DROPOUT, *settings.split()]
    stopped = injected(faults.SignalAtStep((0,), 9, (signal.SIGINT,)), *command, "resume=never").expect(130)
    assert (stopped.report["status"], stopped.report["steps"]["done"]) == ("interrupted", 9)

    status = main(shlex.split(stopped.output.partition("to resume: safetrain ")[2]))

    resumed, whole = Outcome(status, capsys.readouterr().out, stopped.folder), safetrain(*command)
    assert "after step 9" in resumed.output
    assert_identical(resumed, whole)
    assert resumed.report["steps"] == whole.report["steps"]


def test_a_second_ctrl_c_does_not_wait_for_a_save(injected, job):
    outcome = injected(faults.SignalAtStep((0,), 5, (signal.SIGINT, signal.SIGINT)), *job).expect(130)

    assert (saved_steps(outcome), len(outcome.steps)) == ([2, 4], 4)


def test_a_run_stops_ahead_of_its_time_limit(safetrain, job):
    stopped = safetrain(*job, "output_dir=out", "train.max_time=0.001s").expect(0)

    assert (stopped.report["status"], saved_steps(stopped)) == ("interrupted", [1])
    assert_identical(safetrain(*job, "output_dir=out", "train.max_time=1:00:00"), safetrain(*job))


def test_a_finished_run_changes_nothing_and_can_be_trained_further(safetrain, job):
    def files():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("out").rglob("*") if path.is_file()}

    steps, before = safetrain(*job, "output_dir=out").steps, files()

    assert "already finished" in safetrain(*job, "output_dir=out").expect(0).output
    assert files() == before
    assert safetrain(*job, "output_dir=out", "train.epochs=1").expect(3).pasted("resume-mismatch") == [
        f"train.max_steps={STEPS}"
    ]

    longer = safetrain(*job, "output_dir=out", "train.epochs=4").expect(0)
    assert longer.codes == ["schedule-replanned", "earlier-run-kept"]
    assert (longer.steps[:STEPS], [step["lr"] for step in longer.steps[STEPS:]]) == (
        steps,
        pytest.approx([n / 1600 for n in (4, 3, 2, 1)]),
    )
    assert [line["step"] for line in longer.lines("metrics.jsonl") if "split" in line] == [4, 8, 12, 16]
    assert Path("out/earlier/1/model/model.safetensors").read_bytes() == before[Path("out/model/model.safetensors")][0]


def test_changed_settings_and_data_are_named(safetrain, interrupted, job, reviews):
    config = interrupted.config
    changed = safetrain(*job, "output_dir=out", "train.lr=0.5", "train.seed=1").expect(3)
    assert changed.pasted("resume-mismatch") == ["train.lr=0.01", "train.seed=0"]
    assert (changed.config, len(changed.steps)) == (config, 7)

    reviews.write_text(reviews.read_text().replace("w0 ", "w0 w0 ", 1))
    corrected = safetrain(*job, "output_dir=out").expect(3)
    assert "the train data" in corrected.finding("resume-mismatch")["message"]

    resumed = safetrain(*job, "output_dir=out", *corrected.pasted("resume-mismatch")).expect(0)
    assert (resumed.finding("resume-mismatch")["severity"], len(resumed.steps)) == ("note", STEPS)


def test_must_needs_a_checkpoint_and_a_path_may_be_another_folders(safetrain, interrupted, job):
    assert "no checkpoint" in safetrain(*job, "resume=must").refused("resume-mismatch")["message"]

    assert_identical(safetrain(*job, "resume=out/checkpoints/step-00000006"), safetrain(*job))
    assert saved_steps(interrupted) == [6, 7]


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(file.read_bytes()[:-9]),
        Path.unlink,
        lambda file: file.write_bytes(file.read_bytes()[:-1] + b"?"),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(safetrain, interrupted, job, damage):
    damage(next(Path("out/checkpoints/step-00000007").glob("*.safetensors")))
    shutil.copytree("out", "worse")
    Path("worse/checkpoints/step-00000006/manifest.json").write_text("{")

    resumed = safetrain(*job, "output_dir=out")

    assert resumed.finding("checkpoint-damaged")["severity"] == "warning"
    assert_identical(resumed, safetrain(*job))
    assert safetrain(*job, "output_dir=worse").expect(3).finding("checkpoint-damaged")["severity"] == "error"


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(safetrain, job, monkeypatch):
    plain = durable.write

    def write(path, content):
        if Path("out/checkpoints/step-00000004").exists():
            path.write_bytes(content[:50])
            raise OSError(errno.ENOSPC, "No space left on device")
        plain(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(durable, "write", write)
        failed = safetrain(*job, "output_dir=out").expect(3)

    assert (failed.codes, saved_steps(failed)) == (["disk-space"], [2, 4])
    assert_identical(safetrain(*job, "output_dir=out"), safetrain(*job))


def test_the_disk_is_measured_before_step_1(safetrain, job, monkeypatch):
    done = safetrain(*job)
    model, checkpoint = (sum(each.nbytes for each in done.weights.values()) * n for n in (1, 3))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=model + 2.5 * checkpoint))

    outcome = safetrain(*job)

    outcome.refused("disk-space")
    safetrain(*job, *outcome.pasted("disk-space")).expect(0)


def test_a_second_live_run_is_refused_and_writes_nothing(safetrain, job):
    lock = FolderLock(Path("out"))

    assert "error[run-in-progress]" in safetrain(*job, "output_dir=out").expect(3).output
    assert [path.name for path in Path("out").iterdir()] == [".safetrain-lock"]
    lock.release()


def test_somebody_elses_checkpoints_are_never_touched(safetrain, job):
    Path("out/checkpoints/step-00000001").mkdir(parents=True)

    assert "did not write" in safetrain(*job, "output_dir=out").expect(2).output


def test_the_row_with_no_finite_loss_is_named_and_may_be_skipped(safetrain, job, reviews, monkeypatch):
    plain = BaseTask.loss_terms

    def loss_terms(task, model, batch):
        poisoned = (batch.inputs["input_ids"] == models.UNKNOWN).any()
        return {name: term + (torch.inf if poisoned else 0) for name, term in plain(task, model, batch).items()}

    monkeypatch.setattr(BaseTask, "loss_terms", loss_terms)
    data = rows.labelled(56)
    data[20]["text"] += " poison"
    command = [*job, f"data={rows.write_csv(reviews, data)}", "data.validation_fraction=0", "output_dir=out"]

    stopped = safetrain(*command).expect(3)

    assert [example["line"] for example in stopped.finding("non-finite-step")["examples"]] == [22]
    skipping = [*command, *stopped.pasted("non-finite-step")]
    assert "2 steps have been skipped" in safetrain(*skipping, "checks.max_skipped_steps=2").expect(3).output
    done = safetrain(*skipping).expect(0)
    assert (done.report["steps"]["skipped"], sum(step["loss"] is None for step in done.steps)) == (3, 3)
    assert all(weight.isfinite().all() for weight in done.weights.values())


@pytest.mark.parametrize(
    ("strategy", "fault"),
    [
        ("ddp", faults.NanLoss),
        ("fsdp", faults.NanGradient),
        ("zero2", faults.NanLoss),
        ("zero3", faults.NanGradient),
        ("zero1", faults.NanGradient),
    ],
)
def test_a_nan_on_one_rank_is_skipped_by_all(injected, on_ranks, job, strategy, fault):
    command = [*job, "checks.non_finite=skip", "train.max_steps=4", "train.optimizer=sgd"]

    two = on_ranks(*command, f"strategy={strategy}", prepare=fault((1,), 2)).expect(0)

    assert "step 2" in two.finding("non-finite-step")["message"]
    torch.testing.assert_close(two.weights, injected(fault((0,), 2), *command).weights, atol=1e-5, rtol=0)


def test_a_nan_on_one_rank_stops_all_and_keeps_the_step_before(on_ranks, job):
    outcome = on_ranks(*job, prepare=faults.NanLoss((1,), 4)).expect(3)

    assert (outcome.output.count("error[non-finite-step]: the loss of step 4"), saved_steps(outcome)) == (1, [2, 3])


@pytest.mark.parametrize("ranks", [1, 2])
def test_out_of_memory_on_one_rank_redoes_the_step_in_smaller_passes(safetrain, injected, on_ranks, job, ranks):
    command, fault = [*job, "train.optimizer=sgd"], faults.OutOfMemory((ranks - 1,), 3)

    outcome = on_ranks(*command, prepare=fault) if ranks > 1 else injected(fault, *command)

    assert outcome.expect(0).finding("out-of-memory")["severity"] == "note"
    torch.testing.assert_close(outcome.weights, safetrain(*command).weights, atol=1e-6, rtol=0)
    assert (
        json.loads(next(outcome.folder.glob("checkpoints/*12/state.json")).read_text())["micro_batch_tokens"]["used"]
        < 100
    )


def test_a_sharded_run_that_is_out_of_memory_says_how_to_resume(on_ranks, job):
    command = [*job, "strategy=fsdp", "output_dir=out"]

    failed = on_ranks(*command, prepare=faults.OutOfMemory((1,), 3)).expect(3)

    assert (failed.finding("out-of-memory")["ranks"], saved_steps(failed)) == ([1], [2])
    printed = shlex.split(re.search(r"to resume.*?: safetrain (.*)", failed.output)[1])
    assert printed[-1:] == failed.pasted("out-of-memory")
    assert len(on_ranks(*printed).expect(0).steps) == STEPS


def test_an_export_that_is_not_the_trained_model_is_not_delivered(safetrain, job, monkeypatch):
    plain = hf.PreTrainedModel.save_pretrained

    def placeholders(model, folder, state_dict):
        plain(model, folder, state_dict={name: each * ("classifier" not in name) for name, each in state_dict.items()})

    with monkeypatch.context() as patch:
        patch.setattr(hf.PreTrainedModel, "save_pretrained", placeholders)
        failed = safetrain(*job, "output_dir=out").expect(3)

    assert (failed.codes, failed.model.exists()) == (["export-mismatch"], False)
    assert_identical(safetrain(*job, "output_dir=out"), safetrain(*job))


def test_a_stored_format_1_run_folder_resumes(safetrain):
    """Never make these files again: they stand for what users have on their disks."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())

    resumed = safetrain(*expected["command"], "output_dir=interrupted", "device=cpu").expect(0)

    assert "after step 3" in resumed.output
    assert [step["loss"] for step in resumed.steps] == pytest.approx(expected["losses"], abs=1e-4)
    assert "already finished" in safetrain(*expected["command"], "output_dir=finished", "device=cpu").expect(0).output
    scored = safetrain("eval", "model=finished/model", "data=rows.jsonl", "device=cpu").expect(0)
    assert scored.report["metrics"]["test"]["loss"] == pytest.approx(expected["final"], abs=1e-4)


def test_a_guess_at_a_slow_save_does_not_end_a_run_that_has_time(safetrain, job, monkeypatch):
    monkeypatch.setattr(train, "checkpoint_bytes", lambda *_: 84 * 10**9)  # As for 7B parameters.

    outcome = safetrain(*job, "train.max_time=25m", "checkpoint.every=auto").expect(0)

    assert (outcome.report["status"], len(outcome.steps)) == ("finished", STEPS)

import json
import re
from pathlib import Path

import pytest
import torch

from safetrain.cli.main import main
from safetrain.commands.preflight import stages
from safetrain.models import weights
from safetrain.training import loop

pytestmark = pytest.mark.slow


@pytest.fixture
def job(bert, reviews):
    return [f"model={bert}", f"data={reviews}", "train.epochs=1"]


def test_the_run_folder_has_its_documented_shape(safetrain, job):
    outcome = safetrain(*job, "device=cpu").expect(0)

    assert sorted(path.name for path in outcome.folder.iterdir()) == [
        "checkpoints",
        "config.yaml",
        "finished.json",
        "metrics.jsonl",
        "model",
        "report.html",
        "report.json",
        "scores.json",
    ]
    assert [list(step) for step in outcome.steps] == [["step", "loss", "grad_norm", "lr", "tokens", "seconds"]] * 2
    assert outcome.lines("metrics.jsonl")[-1] == {
        "step": 2,
        "split": "validation",
        **outcome.report["metrics"]["validation"],
    }
    report = outcome.report
    assert min(report["ranks"][0].pop(key) for key in ("peak_device_bytes", "peak_host_bytes")) > 0
    assert {key: report[key] for key in ("format", "status", "task", "splits", "ranks", "checks_not_run")} == {
        "format": 1,
        "status": "finished",
        "task": "classification",
        "splits": {"train": {"rows": 54, "skipped": 0}, "validation": {"rows": 6, "skipped": 0}},
        "ranks": [{"rank": 0, "dry_run": "passed", "device": outcome.config["device"].replace("cuda", "cuda:0")}],
        "checks_not_run": [],
    }
    config = outcome.config
    assert (config["task"], config["data"]["max_length"], config["train"]["lr"]) == ("classification", 32, 5e-5)


def test_the_summary_comes_before_plain_progress_lines(safetrain, job):
    output = safetrain(*job).output

    summary = [line.split()[0] for line in output[: output.index("step 1/2")].splitlines()]
    assert {"task", "columns", "labels", "limits", "strategy", "steps"} <= set(summary)
    assert re.search(r"^step 2/2  loss \d\.\d{4}  [\d,]+ tokens/s  0:00:00 left$", output, re.MULTILINE)
    assert "\x1b" not in output


def test_a_terminal_gets_a_bar(safetrain, job, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "70")

    assert re.search(r"step 2/2 .*━.* loss .* tokens/s .* left", safetrain(*job).output)


def test_the_recorded_config_repeats_the_run(safetrain, job):
    first = safetrain(*job, "device=cpu")

    again = safetrain("--config-dir", first.folder, "--config-name", "config", "device=cpu").expect(0)

    torch.testing.assert_close(again.weights, first.weights, atol=0, rtol=0)


def test_the_default_folder_follows_data_and_settings_but_not_length(job, reviews):
    def folders(*settings):
        assert main(["prepare", *job, "data.cache_dir=cache", *settings]) == 0
        return [path.name for path in Path("outputs").iterdir()]

    assert re.fullmatch(r"bert\d*-reviews-[0-9a-f]{8}", *folders())
    assert len(folders("train.max_steps=7")) == 1
    assert len(folders("train.lr=0.1")) == 2
    reviews.write_text(reviews.read_text() + "w1,ham\n")
    assert len(folders()) == 3


def test_check_leaves_a_training_run_alone_and_a_new_run_keeps_it(safetrain, job):
    first = safetrain(*job, "output_dir=out")
    report, model = first.report, (first.folder / "model" / "model.safetensors").read_bytes()

    safetrain("check", *job, "output_dir=out").expect(0)
    assert first.report == report
    assert json.loads(Path("out/check/report.json").read_text())["status"] == "checked"

    second = safetrain(*job, "output_dir=out", "train.lr=0.01", "resume=never").expect(0)
    assert (second.codes, len(second.steps)) == (["earlier-run-kept"], 2)
    assert Path("out/earlier/1/model/model.safetensors").read_bytes() == model


def test_files_that_safetrain_did_not_write_are_never_replaced(safetrain, job):
    Path("config.yaml").write_text("mine: true\n")

    assert "safetrain did not write" in safetrain(*job, "output_dir=.").expect(2).output
    assert Path("config.yaml").read_text() == "mine: true\n"


def test_prepare_loads_no_weights(safetrain, job, monkeypatch):
    monkeypatch.setattr(weights, "instantiate", lambda *_: pytest.fail("loaded weights"))

    outcome = safetrain("prepare", *job).expect(0)

    assert (outcome.report["status"], outcome.report["ranks"][0]["dry_run"]) == ("checked", "not run")
    assert "dry run" in [entry["check"] for entry in outcome.report["checks_not_run"]]


def test_an_unexpected_error_is_status_1_with_a_report(safetrain, job, monkeypatch):
    monkeypatch.setattr(stages, "prepare_rows", lambda *_: 1 / 0)

    outcome = safetrain(*job).expect(1)

    assert outcome.report["status"] == "failed"
    assert "Traceback" in outcome.output


def test_a_failure_in_the_last_scores_does_not_cost_the_model(safetrain, job, monkeypatch):
    monkeypatch.setattr(loop, "evaluate", lambda *_: 1 / 0)

    assert "classifier.weight" in safetrain(*job).expect(1).weights


@pytest.mark.parametrize("content", ["", "text,label\n", "text,label\n,a\n,b\n"])
def test_an_empty_data_set_gets_a_short_message(safetrain, job, reviews, content):
    reviews.write_text(content)

    safetrain(*job, "data.text=text", "data.label=label").refused("empty-data")

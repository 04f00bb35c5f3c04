"""What users' scripts and stored runs rely on, as release 0.1.0 had it. Only public names are used here.

The files in stored/released were written by that release. Never make them again, and change these tests only to add.
"""

import inspect
import json
import logging
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import yaml

import safetrain as package
from safetrain.cli.main import main
from tests.support import faults, rows
from tests.support.outcome import Outcome
from tests.support.ranks import run_ranks

STORED = Path(__file__).parent / "stored" / "released"
INTERFACE = json.loads((STORED / "interface.json").read_text())
RUNS = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def printed(capsys, monkeypatch, request):
    # Hydra prints --info through the root logger, which it sets up for the rest of the process.
    monkeypatch.setattr(logging.root, "handlers", [])
    request.addfinalizer(partial(logging.root.setLevel, logging.root.level))  # noqa: PT021

    def run(*argv):
        capsys.readouterr()
        assert main(list(argv)) == 0
        return capsys.readouterr().out

    return run


def value_at(tree, key):
    section, _, name = key.rpartition(".")
    return (tree[section] if section else tree)[name]


def test_every_key_keeps_its_default(printed):
    tree = yaml.safe_load(printed("--cfg", "job"))

    assert {key: value_at(tree, key) for key in INTERFACE["keys"]} == {
        key: released["default"] for key, released in INTERFACE["keys"].items()
    }


def test_every_choice_of_a_key_is_still_valid():
    for key, released in INTERFACE["keys"].items():
        for choice in released.get("choices", ()):
            [finding] = package.train(["model=m", "data=absent.csv", f"{key}={choice}"]).findings
            assert "no such file" in finding.message


def test_every_finding_code_is_explained_and_can_still_be_waived(printed):
    for code, released in INTERFACE["codes"].items():
        assert code in printed("explain", code)
        if released["waivable"]:
            [finding] = package.train(["model=m", "data=absent.csv", f"checks.allow=[{code}]"]).findings
            assert "no such file" in finding.message


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_a_public_name_keeps_its_signature(name):
    released = INTERFACE["names"][name]
    public = getattr(package, name)
    parameters = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(public).parameters.values()
    ]
    added = parameters[len(released["parameters"]) :]

    assert name in package.__all__
    assert parameters[: len(released["parameters"])] == released["parameters"]
    assert all(default is not None for _, _, default in added)
    assert set(released["attributes"]) <= {*dir(public), *getattr(public, "__dataclass_fields__", ())}


@pytest.mark.parametrize(
    "flags",
    [
        "--help",
        "-h",
        "--version",
        "-c all",
        "--cfg hydra",
        "--cfg job --package train --resolve",
        "-c job -p train.lr",
        "--info defaults",
        "-i searchpath",
        "--multirun --help",
        "-m --help",
        "--local_rank=0 --version",
        "--local-rank 0 --version",
        *(f"{flag} . --config-name own --cfg job" for flag in ("--config-dir", "-cd", "--config-path", "-cp")),
        "-cd . -cn own -c job",
    ],
)
def test_every_flag_is_accepted(printed, flags):
    Path("own.yaml").write_text("model: bert\n")

    assert printed(*flags.split(), "model=m", "data=d")


def test_every_command_and_exit_status(safetrain, bert, reviews, monkeypatch):
    job = [f"model={bert}", f"data={reviews}", "train.max_steps=2"]
    for command, status in [("prepare", "checked"), ("check", "checked"), ("train", "finished")]:
        outcome = safetrain(command, *job).expect(0)
        assert outcome.report["status"] == status
    for command in ("eval", "predict"):
        assert safetrain(command, f"model={outcome.model}", f"data={reviews}").expect(0).report["status"] == "finished"

    safetrain(*job, "train.lrr=1").expect(2)
    bad = rows.write_jsonl(Path("bad.jsonl"), [*rows.tokenised(20), {"input_ids": [999], "labels": 0}])
    safetrain(*job, f"data={bad}").expect(3)
    with monkeypatch.context() as patch:
        faults.SignalAtStep((0,), 1, (signal.SIGTERM,))(0, patch.setattr)
        safetrain(*job).expect(128 + signal.SIGTERM)
    monkeypatch.setattr("torch.optim.AdamW.step", lambda optimizer, *_: 1 / (optimizer.param_groups[0]["lr"] < 1e-9))
    safetrain(*job, "checks.dry_run=false").expect(1)


@pytest.mark.parametrize("name", ["full", "lora", pytest.param("sharded", marks=pytest.mark.slow)])
def test_the_same_command_finds_and_resumes_a_stored_run(name, capsys, monkeypatch, tmp_path):
    run = RUNS[name]
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    Path("runs").rename("outputs")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    if run["ranks"] == 1:
        status, output = main(run["command"]), capsys.readouterr().out
    else:
        (status, _), output = run_ranks(run["command"], run["ranks"])

    resumed = Outcome(status, output, Path("outputs", run["folder"])).expect(0)
    assert "after step 3" in output
    assert [step["loss"] for step in resumed.steps] == pytest.approx(run["losses"], abs=1e-5)
    assert len(list(Path("outputs").iterdir())) == len(RUNS)

import json
import math
import signal
from pathlib import Path

import pytest
import yaml

from safetrain.cli.main import main
from safetrain.config.compose import ConfigFile
from safetrain.config.sweep import sweep
from tests.support.outcome import Outcome
from tests.support.programs import SAFETRAIN, finish, rank_process, started, torchrun, wait_for_steps


def trials_of(*arguments, file=None):
    seen = []

    def run(trial):
        seen.append((trial.settings(), trial.folder))
        return 0.0

    sweep(arguments, file or ConfigFile(), run)
    return seen


@pytest.fixture
def job(reviews):
    return ["-m", f"data={reviews}", "device=cpu", "data.cache_dir=cache", "output_dir=sweep", "train.epochs=1"]


def test_commas_sweep_presets_ids_and_paths_alike():
    Path("a,b.csv").touch()

    trials = trials_of(
        "+model=t5,org/name,./mon modèle", "data=a,b.csv", "train.lr=1e-4,3e-4", "data.text=[x,y]", "data.delimiter=,"
    )

    assert [(tree["model"]["name"], tree["train"]["lr"]) for tree, _ in trials] == [
        (name, lr) for name in ("google-t5/t5-small", "org/name", "./mon modèle") for lr in (1e-4, 3e-4)
    ]
    data = trials[0][0]["data"]
    assert (data["path"], data["text"], data["delimiter"]) == ("a,b.csv", ["x", "y"], ",")
    assert [folder.name for _, folder in trials] == list("012345")
    assert trials[0][1].match("outputs/sweep-*/0")


def test_a_config_file_can_hold_the_sweep(tmp_path):
    Path("grid.yaml").write_text(
        "data: demo\nhydra:\n  sweeper:\n    params:\n      model: bert,t5\n      train.seed: range(2)\n"
    )

    trials = trials_of("hydra.sweep.dir=mine", file=ConfigFile(tmp_path, "grid"))

    assert [(tree["model"]["name"][-5:], tree["train"]["seed"]) for tree, _ in trials] == [
        (name, seed) for name in ("cased", "small") for seed in (0, 1)
    ]
    assert trials[3][1] == Path("mine/3")


def test_a_mistyped_key_stops_a_sweep_before_its_first_trial(capsys):
    assert main(["-m", "model=bert", "data=demo", "train.rl=1,2"]) == 2
    assert "did you mean train.lr?" in capsys.readouterr().err
    assert list(Path().iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["nproc", "torchrun"])
def test_a_refused_trial_does_not_end_a_sweep_on_two_ranks(safetrain, job, bert, reviews, launcher):
    program = [*SAFETRAIN, "nproc=2"] if launcher == "nproc" else torchrun()

    status, output = finish([*program, *job, f"model={bert}", "train.lr=1e-2", "data.max_length=99,0,5"])

    assert status == 0, output
    trials = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    assert [(each["trial"], each["status"]) for each in trials] == [(2, "finished"), (0, "refused"), (1, "invalid")]
    alone = safetrain(f"model={bert}", f"data={reviews}", "train.lr=1e-2", "train.epochs=1", "data.max_length=5")
    assert trials[0]["objective"] == pytest.approx(alone.report["metrics"]["validation"]["loss"], abs=1e-5)
    assert len(Outcome(0, "", Path("sweep/2")).report["ranks"]) == 2


@pytest.mark.slow
def test_a_sweep_ranks_the_trials_that_finish_and_compares_them(safetrain, job, bert, reviews):
    status, output = finish([*SAFETRAIN, *job, f"model={bert}", "train.lr=1e-2", "data.max_length=99,0,5,32"])

    results = json.loads(Path("sweep/sweep.json").read_text())
    by_number = {trial["trial"]: trial for trial in results["trials"]}
    assert status == 0, output
    assert [by_number[n]["status"] for n in range(4)] == ["refused", "invalid", "finished", "finished"]
    for number, length in ((2, 5), (3, 32)):
        alone = safetrain(
            f"model={bert}", f"data={reviews}", "train.lr=1e-2", "train.epochs=1", f"data.max_length={length}"
        )
        assert by_number[number]["objective"] == pytest.approx(alone.report["metrics"]["validation"]["loss"], abs=1e-5)
    first, second = results["trials"][:2]
    assert (first["objective"] < second["objective"], results["best"]) == (True, first["trial"])
    table = [line.split() for line in output[output.index("rank  trial") :].splitlines()]
    assert table[1] == ["1", str(first["trial"]), f"{first['objective']:.4f}", "finished", first["overrides"][-1]]
    assert table[3] == ["-", "0", "-", "refused", "[sequence-too-long]", "data.max_length=99"]
    assert results["settings"][1]["difference"] == pytest.approx(second["objective"] - first["objective"])
    assert results["summary"][-1] in output


@pytest.mark.slow
def test_a_rank_killed_in_one_trial_does_not_reach_the_next(job, bert):
    with started([*torchrun(), *job, f"model={bert}", "train.max_steps=1000000,2"]) as process:
        members = wait_for_steps(process, Path("sweep/0"))
        rank_process([member for member in members if "SAFETRAIN_TRIAL" in member.environ()], 1).send_signal(
            signal.SIGKILL
        )
        output = process.communicate(timeout=120)[0]

    trials = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    assert process.returncode == 0, output
    assert [(t["trial"], t["status"], t["errors"]) for t in trials] == [
        (1, "finished", []),
        (0, "failed", ["rank-failed"]),
    ]


@pytest.mark.slow
def test_optuna_gets_each_trials_objective(job, bert):
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.sampler.seed=0",
    ]

    status, output = finish([*SAFETRAIN, *job, f"model={bert}", *search, "train.lr=interval(1e-4,1e-1)"])

    assert status == 0, output
    results = json.loads(Path("sweep/sweep.json").read_text())
    scores = [trial["metrics"]["validation"]["loss"] for trial in results["trials"]]
    assert (results["direction"], len(set(scores))) == ("minimize", 2)
    assert math.isclose(yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"], min(scores))


def test_optunas_direction_follows_the_metric():
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "train.lr=interval(0,1)", "eval.metric=accuracy"]

    sweep([*search, "output_dir=sweep"], ConfigFile(), lambda trial: trial.number)

    assert yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"] == 2

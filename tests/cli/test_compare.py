import json
from pathlib import Path

import pytest

from safetrain.cli.main import main
from safetrain.cli.sweep_ranking import ranked_settings, summary_of
from safetrain.findings.render.pages import sweep_page
from tests.support import rows

pytestmark = pytest.mark.slow

COMMON = ["train.max_steps=40", "train.batch_size=16", "checks.dry_run=false", "checkpoint.keep=0", "device=cpu"]
SETTINGS = {
    "idle": ["train.lr=0.0"],
    "good": ["train.lr=0.01", "train.seed=0"],
    "again": ["train.lr=0.01", "train.seed=1"],
    "alike": ["train.lr=0.011"],
    "other": ["data.split_seed=1"],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, trainable_bert):
    folder = tmp_path_factory.mktemp("runs")
    data = rows.write_csv(folder / "reviews.csv", rows.labelled(400, ("ham", "spam"), longest=2))
    for name, own in SETTINGS.items():
        places = [f"output_dir={folder / name}", f"data.cache_dir={folder / 'cache'}"]
        assert main([f"model={trainable_bert}", f"data={data}", *places, *COMMON, *own]) == 0
    return folder


@pytest.fixture
def runs(trained):
    for path in trained.iterdir():
        Path(path.name).symlink_to(path)


def score(run, metric="accuracy"):
    return json.loads(Path(run, "report.json").read_text())["metrics"]["validation"][metric]


def test_runs_are_judged_against_the_first_with_their_settings_and_rows(safetrain, runs):
    outcome = safetrain("compare", "good", "idle", "again/model", "eval.metric=accuracy").expect(0)

    content = json.loads((outcome.folder / "compare.json").read_text())
    _, idle, _ = content["runs"]
    assert [(each["run"], each["verdict"]) for each in content["runs"]] == [
        ("good", "unclear"),
        ("idle", "worse"),
        ("again/model", "unclear"),
    ]
    assert (content["metric"], idle["score"], idle["difference"]) == (
        "accuracy",
        score("idle"),
        score("idle") - score("good"),
    )
    assert idle["interval"][0] < idle["difference"] < idle["interval"][1] < 0
    assert (idle["rows"]["better"] - idle["rows"]["worse"]) / idle["rows"]["compared"] == pytest.approx(
        idle["difference"]
    )
    assert idle["settings"] == {"train.lr": [0.01, 0]}
    assert "train.lr: 0.01 -> 0" in outcome.output
    assert idle["rows"]["examples"][0]["input"] in outcome.output
    assert "from seed to seed" in outcome.output


def test_a_lower_loss_is_better(safetrain, runs):
    assert "better" in safetrain("compare", "idle", "good").expect(0).output.splitlines()[3]


def test_other_rows_are_refused_and_the_printed_way_out_works(safetrain, runs):
    refused = safetrain("compare", "good", "other").expect(3)

    assert "error[not-comparable]: good and other were scored on different rows" in refused.output
    rows.write_jsonl(Path("same.jsonl"), rows.labelled(400, ("ham", "spam"), longest=2))
    scored = [
        safetrain("eval", f"model={run}/model", f"data={data}").expect(0).folder
        for run, data in (("good", "reviews.csv"), ("other", "same.jsonl"))
    ]
    assert "on 400 test rows" in safetrain("compare", *scored).expect(0).output


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["good"], 2, "two runs or more"),
        (["good", "nowhere"], 2, "nowhere is not the folder of a run"),
        (["good", "idle", "eval.metric=f1"], 2, "one of loss, accuracy, macro_f1"),
        (["good", "idle", "train.lr=1"], 2, "does not take train.lr"),
        (["good", Path(__file__).parents[1] / "stored/format-1/finished"], 3, "safetrain eval"),
    ],
)
def test_a_wrong_command_names_its_fix(safetrain, runs, words, status, message):
    assert message in safetrain("compare", *words).expect(status).output


def test_a_sweep_averages_seeds_and_names_what_cannot_be_told_from_the_best(runs):
    trials = [
        {"trial": at, "overrides": own, "output_dir": name, "objective": score(name)}
        | {"status": "finished", "errors": [], "metrics": {}}
        for at, (name, own) in enumerate(SETTINGS.items())
    ]

    settings = ranked_settings(trials, "accuracy", "validation", lower_is_better=False)

    assert {tuple(each["trials"]): each["verdict"] for each in settings[1:]} == {
        (3,): "unclear",
        (0,): "worse",
        (4,): None,
    }
    assert (settings[0]["trials"], settings[0]["score"]) == ([1, 2], (score("good") + score("again")) / 2)
    sweep = {"metric": "accuracy", "direction": "maximize", "best": 1, "trials": trials, "settings": settings}
    page = sweep_page(sweep | {"summary": summary_of(settings)}, Path())
    assert "Trial 3 cannot be told from the best, trials 1, 2." in page
    assert "but not clearly" in page

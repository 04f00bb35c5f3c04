"""report.html, the model card and the trackers."""

import os
import re
import shutil
import subprocess
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from PIL import Image
from sklearn import metrics

from safetrain.commands.reporting import trackers
from safetrain.findings.render.pages import sweep_page
from tests.support import rows

HOSTILE = ("<script>document.title='owned'</script>", '"><img src=x onerror=alert(1)>', "```\u202e{{7*7}}")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        return [each["alt"] for tag, each in self.tags if tag == "img"]

    def assert_self_contained(self):
        assert "script" not in [tag for tag, _ in self.tags]
        assert all(each["src"].startswith("data:image/svg+xml;base64,") for _, each in self.tags if "src" in each)
        assert not [name for _, each in self.tags for name in each if name.startswith("on")]


@pytest.fixture
def hostile(safetrain, char_bert):
    data = [{"text": f"{at} {HOSTILE[at % 2]}", "label": HOSTILE[at % 3]} for at in range(60)]
    name = rows.write_csv(Path("<b>&.csv"), data)
    return safetrain(f"model={char_bert}", f"data={name}", "data.validation_fraction=0.3", "train.batch_size=8").expect(
        0
    )


def test_a_finished_runs_page_has_every_part_and_users_text_stays_text(hostile):
    page = Page((hostile.folder / "report.html").read_text("utf-8"))

    page.assert_self_contained()
    assert len(page.pictures) == 5
    for part in (
        "Finished",
        "The worst mistakes",
        "the model's limit is 64",
        "Dry run on rank 0",
        *HOSTILE[:2],
        "{{7*7}}",
    ):
        assert part in page.text
    assert "\u202e" not in page.text


def test_scores_for_each_class_are_scikit_learns(safetrain, bert, reviews):
    trained = safetrain(f"model={bert}", f"data={reviews}", f"data.validation={reviews}", "train.lr=1e-2").expect(0)
    given = [
        line["prediction"] for line in safetrain("predict", f"model={trained.model}", f"data={reviews}").predictions
    ]
    true = [row["label"] for row in rows.labelled(60)]

    expected = metrics.precision_recall_fscore_support(true, given, zero_division=0)

    for key, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [each[key] for each in trained.report["classes"]] == pytest.approx(values.tolist())
    assert trained.report["mistakes"]
    assert all(true[each["row"]] == each["expected"] != given[each["row"]] for each in trained.report["mistakes"])


def test_a_refused_runs_page_shows_the_row_and_its_length(safetrain, bert):
    data = rows.write_jsonl(Path("a.jsonl"), [*rows.tokenised(30), {"input_ids": [9] * 50, "labels": 0}])

    outcome = safetrain(f"model={bert}", f"data={data}", "data.validation_fraction=0").expect(3)

    page = Page((outcome.folder / "report.html").read_text("utf-8"))
    assert re.search(r"(?s)Refused before step 1.*a.jsonl:31.*input_ids has 50 tokens", page.text)
    assert (page.pictures, sum(outcome.report["lengths"]["tokens"]["counts"])) == (["Histogram of tokens"], 31)


def test_trained_tokens_are_marked(safetrain, llama):
    data = rows.write_jsonl(Path("a.jsonl"), [{"prompt": f"say {at}", "completion": "<ok>"} for at in range(9)])

    outcome = safetrain("prepare", f"model={llama}", f"data={data}").expect(0)

    assert "<mark>&lt;ok&gt;&lt;/s&gt;</mark>" in (outcome.folder / "report.html").read_text("utf-8")


def test_a_sweeps_page_ranks_and_links_its_trials(hostile):
    first = {"trial": 1, "overrides": ["a=1", HOSTILE[0]], "output_dir": str(hostile.folder), "status": "finished"}
    second = {"trial": 0, "overrides": ["a=1", "b=2"], "output_dir": "none", "status": "invalid", "metrics": {}}
    trials = [first | {"errors": [], "metrics": hostile.report["metrics"]}, second | {"errors": ["invalid-config"]}]

    page = Page(
        sweep_page({"metric": "loss", "direction": "minimize", "best": 1, "trials": trials}, hostile.folder.parent)
    )

    page.assert_self_contained()
    assert re.search(r"(?s)Trial 1 is the best of 2.*<script>.*finished.*b=2.*invalid-config", page.text)
    assert [each["href"] for tag, each in page.tags if tag == "a"] == [f"./{hostile.folder.name}/report.html"]


@pytest.mark.slow
def test_the_page_draws_in_a_browser_with_no_network(hostile):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [
        browser,
        *flags.split(),
        "--disable-component-update",
        "--user-data-dir=profile",
        "--window-size=1100,2400",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0)

    shown = subprocess.run(
        [*command, "--screenshot=page.png", "--dump-dom", (hostile.folder / "report.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=90,
        check=True,
    )

    assert f"<title>{hostile.folder.name} " in shown.stdout
    colours = {colour for _, colour in Image.open("page.png").convert("RGB").getcolors(1 << 24)}
    assert (0xCF, 0x22, 0x2E) in colours  # The validation curve.


def test_the_model_card_states_origin_scores_and_versions(hostile, char_bert):
    card = ModelCard.load(hostile.model / "README.md")

    blocks = [yaml.safe_load(text) for _, text in re.findall(r"(?s)\n(`{3,})yaml\n(.*?)\n\1\n", card.text)]
    assert (card.data.library_name, blocks[0]["name"], blocks[1]["train"]["file"]) == (
        "transformers",
        char_bert.name,
        "<b>&.csv",
    )
    assert (blocks[2]["train.batch_size"], len(blocks[1]["train"]["fingerprint"]), "torch" in blocks[3]) == (
        8,
        12,
        True,
    )
    assert f"| validation | loss | {hostile.report['metrics']['validation']['loss']:.4f} |" in card.text
    assert str(char_bert.parent) not in card.text


@pytest.mark.slow
def test_each_tracker_gets_the_runs_figures_on_local_storage(safetrain, bert, reviews, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    outcome = safetrain(f"model={bert}", f"data={reviews}", "trackers=[tensorboard,mlflow,wandb]").expect(0)

    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = [step["loss"] for step in outcome.steps]
    assert outcome.codes == []
    events = EventAccumulator(str(outcome.folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [each.value for each in events] == pytest.approx(losses)
    client = MlflowClient(f"sqlite:///{outcome.folder / 'mlflow.db'}")
    [run] = client.search_runs([client.get_experiment_by_name("safetrain").experiment_id])
    assert [each.value for each in client.get_metric_history(run.info.run_id, "train/loss")] == losses
    assert (run.info.status, run.data.params["train.batch_size"]) == ("FINISHED", "32")
    [stored] = outcome.folder.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in stored.read_bytes() for loss in losses)


def test_a_tracker_that_fails_or_hangs_does_not_end_the_run(safetrain, bert, reviews, monkeypatch):
    def failing(run, stream):
        next(iter(stream))
        raise ConnectionError("no server")

    monkeypatch.setattr(trackers, "_TRACKERS", {"mlflow": failing, "wandb": lambda run, stream: time.sleep(60)})
    monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0.1)

    outcome = safetrain(f"model={bert}", f"data={reviews}", "trackers=[mlflow,wandb]").expect(0)

    assert (outcome.codes, outcome.report["status"]) == (["tracker-failed"] * 2, "finished")

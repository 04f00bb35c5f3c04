"""Training on from a trained model."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers as hf

from tests.support import rows

SIX = tuple("bcdefg")
BRIEF = ("train.max_steps=2", "checks.dry_run=false")
UNMOVED = (*BRIEF, "train.lr=0")
pytestmark = pytest.mark.slow


def data_of(classes, name="rows.csv"):
    return f"data={rows.write_csv(Path(name), rows.labelled(20 * len(classes), classes))}"


def head_rows(outcome):
    names = hf.AutoConfig.from_pretrained(outcome.model).id2label
    weights = outcome.weights
    return {
        name: torch.cat([weights["classifier.weight"][i], weights["classifier.bias"][i, None]])
        for i, name in names.items()
    }


@pytest.fixture
def first(safetrain, bert):
    return safetrain(f"model={bert}", data_of(SIX, "six.csv"), *BRIEF, "train.lr=1e-2").expect(0)


def test_a_seventh_class_costs_the_six_nothing(safetrain, bert):
    six = data_of(SIX, "six.csv")
    learnt = safetrain(f"model={bert}", six, "train.lr=1e-2", "train.max_steps=150").expect(0)
    further = safetrain(f"model={learnt.model}", data_of((*SIX, "a")), *BRIEF).expect(0)

    scored = safetrain("eval", f"model={further.model}", six).expect(0)

    assert learnt.report["metrics"]["validation"]["accuracy"] == 1
    assert scored.report["metrics"]["test"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ((*SIX, "a"), "6 classes keep their trained weights; new: a"),
        ((*SIX[:5], "a"), "5 classes keep their trained weights; new: a; dropped: g"),
    ],
)
def test_each_class_keeps_its_row_by_name(safetrain, first, classes, message):
    outcome = safetrain(f"model={first.model}", data_of(classes), *UNMOVED).expect(0)

    before, after = head_rows(first), head_rows(outcome)
    assert outcome.finding("classes-changed")["message"] == message
    offset = after.pop("a") - torch.stack(list(before.values())).mean(0)
    assert (offset[:-1].std(), offset[-1]) == (pytest.approx(0.02, rel=0.4), pytest.approx(0, abs=1e-6))
    torch.testing.assert_close(after, {name: before[name] for name in classes[:-1]}, rtol=0, atol=0)


def test_new_classes_start_where_each_can_have_the_highest_logit_and_alike_in_every_run(safetrain, first):
    job = [f"model={first.model}", data_of((*SIX, "a", "z")), *UNMOVED]

    head, again = (safetrain(*job).expect(0).weights["classifier.weight"] for _ in range(2))

    hidden_states = torch.linalg.pinv(head).T
    assert (hidden_states @ head.T).argmax(dim=1).tolist() == list(range(8))
    assert torch.equal(head, again)


def test_a_head_of_the_same_width_for_other_classes_starts_again(safetrain, first):
    outcome = safetrain(f"model={first.model}", data_of(tuple("uvwxyz")), *UNMOVED).expect(0)

    assert "its last layer starts again" in outcome.finding("classes-changed")["message"]
    assert not torch.isclose(outcome.weights["classifier.weight"], first.weights["classifier.weight"]).any()


def test_tags_keep_their_rows_too(safetrain, bert):
    def tagged(name, *kinds):
        each = [{"tokens": [f"w{i % 50}", "w9"], "tags": [f"B-{kinds[i % len(kinds)]}", "O"]} for i in range(40)]
        return f"data={rows.write_jsonl(Path(name), each)}"

    first = safetrain(f"model={bert}", tagged("a.jsonl", "PER", "ORG"), *BRIEF, "train.lr=1e-2").expect(0)
    outcome = safetrain(f"model={first.model}", tagged("b.jsonl", "PER", "ORG", "LOC"), *UNMOVED).expect(0)

    before, after = head_rows(first), head_rows(outcome)
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    assert "new: B-LOC" in outcome.finding("classes-changed")["message"]


@pytest.fixture
def adapter(safetrain, bert):
    return safetrain(f"model={bert}", data_of(SIX, "six.csv"), "adapter=lora", *BRIEF, "train.lr=3e-2").expect(0)


@pytest.mark.parametrize("how", [(), ("adapter=lora",), ("adapter=lora", "adapter.merge=true"), ("adapter=head",)])
def test_a_lora_export_goes_on_with_its_updates_and_classes(safetrain, adapter, how):
    outcome = safetrain(f"model={adapter.model}", data_of((*SIX, "a")), *UNMOVED, *how).expect(0)

    before, after = (
        safetrain("predict", f"model={each.model}", "data=six.csv").expect(0) for each in (adapter, outcome)
    )
    assert [each["prediction"] for each in after.predictions] == [each["prediction"] for each in before.predictions]
    assert "6 classes keep" in outcome.finding("classes-changed")["message"]
    if how == ("adapter=lora",):
        old, new = (each.adapter_weights for each in (adapter, outcome))
        assert all(torch.equal(new[name], each) for name, each in old.items() if "lora_" in name)


def test_an_adapter_that_is_trained_further_starts_with_its_own_head(safetrain, adapter):
    outcome = safetrain(f"model={adapter.model}", "data=six.csv", "adapter=lora", *UNMOVED).expect(0)

    old, new = (each.adapter_weights for each in (adapter, outcome))
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_columns_prefix_and_lengths_are_kept(safetrain, marian):
    each = [{"target": "w1", "b": pair["target"], "a": pair["source"]} for pair in rows.pairs(20)]
    job = [f"data={rows.write_csv(Path('rows.csv'), each)}", "data.validation_fraction=0"]
    chosen = {"text": "a", "target": "b", "prefix": "w2 ", "max_length": 9, "max_target_length": 5}
    first = safetrain(f"model={marian}", *job, *BRIEF, *(f"data.{key}={value}" for key, value in chosen.items()))

    kept = safetrain("prepare", f"model={first.expect(0).model}", *job).expect(0)
    changed = safetrain("prepare", f"model={first.model}", *job, "data.prefix=''", "data.target=target").expect(0)

    assert {key: kept.config["data"][key] for key in chosen} == chosen
    assert kept.report["example"] == first.report["example"]
    assert "data.prefix='w2 '" in kept.finding("settings-inherited")["message"]
    assert {key: changed.config["data"][key] for key in chosen} == chosen | {"prefix": "", "target": "target"}


def test_another_task_inherits_nothing(safetrain, bert, reviews):
    first = safetrain(f"model={bert}", f"data={reviews}", "task=masked_lm", "data.max_length=6", *BRIEF).expect(0)

    outcome = safetrain("prepare", f"model={first.model}", f"data={reviews}").expect(0)

    assert outcome.report["task"] == "classification"
    assert "settings-inherited" not in outcome.codes


@pytest.mark.parametrize(
    ("typed", "task", "labels"),
    [("task=regression", "regression", None), ("data.labels=[low,mid,high]", "classification", ["low", "mid", "high"])],
)
def test_whole_numbers_mean_what_they_meant(safetrain, bert, typed, task, labels):
    first = safetrain(f"model={bert}", data_of("012"), typed, *BRIEF).expect(0)

    outcome = safetrain("prepare", f"model={first.model}", data_of("02")).expect(0)

    assert (outcome.report["task"], outcome.report["labels"]) == (task, labels)


def test_the_chat_template_and_system_message_are_kept(safetrain, llama):
    job = [f"data={rows.write_jsonl(Path('rows.jsonl'), rows.pairs(20))}"]
    first = safetrain(f"model={llama}", *job, "data.system=Be brief.", *BRIEF).expect(0)

    outcome = safetrain("prepare", f"model={first.model}", *job).expect(0)

    assert outcome.report["example"] == first.report["example"]
    assert outcome.report["example"].count("Be brief.") == 1


def in_hub_cache(folder, repository, cache, commit="0" * 40):
    """Lays a folder out as a repository that has been downloaded."""
    root = cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, root / "snapshots" / commit)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / "main").write_text(commit)


@pytest.mark.parametrize("kind", ["none", "lora"])
def test_an_export_on_a_hub_keeps_its_record_and_adapter(safetrain, bert, tmp_path, monkeypatch, kind):
    each = [{"text": "w5", "body": row["text"], "label": row["label"]} for row in rows.labelled(30)]
    data = f"data={rows.write_csv(Path('rows.csv'), each)}"
    first = safetrain(f"model={bert}", data, "data.text=body", f"adapter={kind}", *BRIEF, "train.lr=3e-2").expect(0)
    in_hub_cache(first.model, f"team/tuned-{kind}", tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    fetched = safetrain("predict", f"model=team/tuned-{kind}", data).expect(0)

    assert fetched.predictions == safetrain("predict", f"model={first.model}", data).expect(0).predictions
    assert fetched.config["data"]["text"] == "body"


def test_a_run_holds_the_commit_that_it_began_with(safetrain, bert, roberta, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    in_hub_cache(bert, "team/moving", tmp_path / "hub")
    job = ["model=team/moving", f"data={reviews}", "checks.dry_run=false", "output_dir=run"]
    safetrain(*job, "train.max_steps=1").expect(0)
    in_hub_cache(roberta, "team/moving", tmp_path / "hub", "1" * 40)

    resumed = safetrain(*job, "train.max_steps=2").expect(0)

    assert "after step 1" in resumed.output
    assert resumed.config["model"]["revision"] == "0" * 40


def change_config(folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "relu"}))


def change_one_weight(folder):
    model = hf.BertForPreTraining.from_pretrained(folder)
    model.bert.encoder.layer[0].output.dense.weight.data[3, 5] += 1
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "why"), [(change_config, "hidden_act was gelu and is relu"), (change_one_weight, "1 weight differs")]
)
def test_a_changed_base_is_refused(safetrain, bert, reviews, change, why):
    base = Path(shutil.copytree(bert, "base"))
    job = ["model=base", f"data={reviews}", "adapter=lora", "checks.dry_run=false", "output_dir=out"]
    first = safetrain(*job, "train.max_steps=2").expect(0)
    change(base)

    assert why in safetrain(*job, "train.max_steps=4").expect(3).finding("resume-mismatch")["why"]
    assert why in safetrain("predict", f"model={first.model}", f"data={reviews}").refused("base-model-changed")["why"]
    assert why in safetrain("export", "out").expect(3).output


@pytest.mark.parametrize("how", ["adapter=lora", "adapter=none"])
@pytest.mark.parametrize("callback", ["ZeroTheBase", "TruncateTheBase"])
def test_overwriting_the_base_in_mid_run_changes_nothing(safetrain, bert, reviews, callback, how):
    shutil.copytree(bert, "base")
    job = ["model=base", f"data={reviews}", how, "train.lr=3e-2", "train.max_steps=4", "checks.dry_run=false"]
    job += ["eval.every=1", "eval.keep_best=true", "eval.metric=accuracy"]
    expected = safetrain(*job).expect(0)

    outcome = safetrain(*job, f"callbacks=tests.support.custom_code.{callback}").expect(0)

    assert [each["loss"] for each in outcome.steps] == [each["loss"] for each in expected.steps]
    assert outcome.report["steps"]["exported"] < 4
    files = [next(each.model.glob("*.safetensors")).read_bytes() for each in (outcome, expected)]
    assert files[0] == files[1]
    assert ("base-model-changed" in outcome.codes) == (how == "adapter=lora")


@pytest.mark.parametrize(("ids", "names"), [("012345", list(SIX)), ("01", ["0", "1"])])
def test_ids_take_the_models_names_only_if_they_reach_its_last_class(safetrain, first, ids, names):
    assert safetrain("prepare", f"model={first.model}", data_of(tuple(ids))).expect(0).report["labels"] == names


def test_an_adapter_with_grown_embeddings_is_trained_further(safetrain, llama):
    tokenizer = hf.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens([f"<new{number}>" for number in range(64)])
    tokenizer.save_pretrained("grown")
    job = [f"data={rows.write_csv(Path('pairs.csv'), rows.pairs(8))}", "adapter=lora", *BRIEF]
    first = safetrain(f"model={llama}", "model.tokenizer=grown", "model.resize_embeddings=true", *job).expect(0)

    further = safetrain(f"model={first.model}", *job, "train.lr=0").expect(0)

    before, after = (each.adapter_weights for each in (first, further))
    assert any("embed_tokens" in name for name in before)
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_an_adapter_in_a_folder_named_like_a_checkpoint_is_a_model(safetrain, bert, reviews):
    trained = safetrain(f"model={bert}", f"data={reviews}", "adapter=lora", *BRIEF).expect(0)
    trained.model.rename("step-100")

    assert len(safetrain("predict", "model=step-100", f"data={reviews}").expect(0).predictions) == 60


def test_a_record_that_the_hub_cannot_be_asked_for_is_told(safetrain, first, tmp_path, monkeypatch):
    (first.model / "safetrain.json").unlink()
    in_hub_cache(first.model, "team/partly-cached", tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    outcome = safetrain("predict", "model=team/partly-cached", "data=six.csv").expect(0)

    assert "could not be asked" in outcome.finding("reading-assumed")["message"]

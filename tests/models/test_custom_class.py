"""A user's model class keeps its arguments, inputs, loss, frozen layers and extra weights."""

import random
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.support import jobs, rows
from tests.support.custom_code import WithFeatures
from tests.support.reference import padded

OWN = "model._target_=tests.support.custom_code"


def with_features(data):
    rng = random.Random(0)
    return [row | {"age": rng.random(), "place": [rng.random(), rng.random()]} for row in data]


@pytest.fixture
def job(bert):
    path = rows.write_csv(Path("a.csv"), with_features(rows.labelled(30)))
    settings = ["train.optimizer=sgd", "train.lr=0.5", "train.max_steps=2", "device=cpu", "data.validation_fraction=0"]
    return [f"model={bert}", f"{OWN}.WithFeatures", "model.args.gamma=2", f"data={path}", *settings]


@pytest.mark.parametrize(
    "layout",
    [
        "",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("strategy=ddp", "strategy=zero3", "adapter=lora adapter.merge=true")
        ),
    ],
)
def test_all_of_it_reaches_the_export(safetrain, on_ranks, job, bert, layout):
    trained = (on_ranks if layout else safetrain)(*job, *layout.split()).expect(0)
    scored = safetrain("eval", f"model={trained.model}", f"{OWN}.WithFeatures", "data=a.csv", "device=cpu").expect(0)

    model = WithFeatures.from_pretrained(trained.model, gamma=2).eval()
    data = with_features(rows.labelled(30))
    tokenizer = hf.AutoTokenizer.from_pretrained(trained.model)
    batch = padded(
        [
            {"input_ids": tokenizer(row["text"])["input_ids"], "labels": model.config.label2id[row["label"]]}
            for row in data
        ]
    )
    features = {name: torch.tensor([row[name] for row in data]) for name in ("age", "place")}
    assert scored.report["metrics"]["test"]["loss"] == pytest.approx(model(**batch, **features).loss.item(), abs=1e-5)
    assert model.temperature != 1
    base = hf.AutoModel.from_pretrained(bert)
    assert model.bert.embeddings.word_embeddings.weight.equal(base.embeddings.word_embeddings.weight)
    assert "limits-unknown" not in trained.codes


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "train.class_weights=balanced",
            "WithFeatures has a loss of its own, and train.class_weights would replace it",
        ),
        ("train.label_smoothing=0.1", "has a loss of its own"),
        ("adapter=lora", "an adapter cannot hold the new weight temperature"),
        ("model.args.gama=2", "unexpected keyword argument 'gama'"),
        ("strategy=fsdp", "strategy=fsdp cannot shard temperature"),
    ],
)
def test_what_would_lose_a_part_of_it_is_refused(safetrain, job, setting, message):
    assert message in safetrain("check", *job, setting).expect(2).output


def test_a_subclass_with_the_usual_loss_may_have_class_weights(safetrain, bert, reviews):
    safetrain(
        "check", f"model={bert}", f"{OWN}.PlainSubclass", f"data={reviews}", "train.class_weights=[1,2,3]"
    ).expect(0)


def test_an_extra_input_that_is_no_number_is_named(safetrain, job):
    data = with_features(rows.labelled(30))
    data[4]["age"] = "unknown"
    rows.write_csv(Path("a.csv"), data)

    [example] = safetrain("prepare", *job).refused("non-finite-data")["examples"]

    assert (example["line"], example["column"]) == (6, "age")


def test_question_answering_keeps_a_loss_of_the_models_own(safetrain, char_bert):
    path = rows.write_jsonl(Path("a.jsonl"), jobs.questions(8))
    command = [
        f"model={char_bert}",
        f"data={path}",
        "train.batch_size=1",
        "train.max_steps=1",
        "checks.dry_run=false",
    ]

    own = safetrain(*command, f"{OWN}.DoubledSpanLoss").expect(0)

    assert own.steps[0]["loss"] == pytest.approx(2 * safetrain(*command).steps[0]["loss"], rel=0.05)


def test_its_own_tensors_start_as_the_constructor_sets_them(safetrain, bert, reviews):
    command = [f"model={bert}", f"{OWN}.OwnTensors", f"data={reviews}", "train.lr=0", "train.max_steps=1"]

    trained = safetrain(*command).expect(0)
    predicted = safetrain("predict", f"model={trained.model}", *command[1:3]).expect(0).predictions

    assert trained.weights["scale"].tolist() == [2, 3, 4]
    assert trained.weights["activation.weight"].tolist() == [0.75]
    assert trained.weights["loss_fct.weight"].tolist() == [1, 5, 9]
    assert min(each["score"] for each in predicted) > 0.99  # The offset, which no checkpoint holds, decides.


def test_predict_needs_the_extra_inputs_of_training(safetrain, job, bert, reviews):
    trained = safetrain(f"model={bert}", f"{OWN}.OptionalAge", "data=a.csv", "train.max_steps=1").expect(0)

    outcome = safetrain("predict", f"model={trained.model}", f"{OWN}.OptionalAge", f"data={reviews}")

    assert "age" in outcome.refused("missing-column")["message"]

import csv
from pathlib import Path

import numpy as np
import pytest

from safetrain.commands import audit
from safetrain.commands.auditing import folds
from safetrain.commands.auditing.bag_of_words import bag_of_words_probabilities, blended
from safetrain.commands.auditing.duplicates import near_duplicates
from tests.support import jobs, rows

pytestmark = pytest.mark.slow

SHORT = ["audit.folds=3", "train.lr=2e-2", "train.max_steps=25", "train.batch_size=16", "checks.dry_run=false"]


def table(outcome, name):
    with (outcome.expect(0).folder / name).open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def test_flipped_labels_of_every_split_come_first_and_near_duplicates_are_listed(safetrain, trainable_bert):
    train, held = rows.labelled(90, longest=2), rows.labelled(20, seed=1, longest=2)
    train[5]["label"] = held[3]["label"] = "spam"
    train[5]["text"] += " é"
    long = "w0 " * 12 + " ".join(f"w{i}" for i in range(10, 20))
    train[0]["text"], held[0]["text"] = f"{long} w9", long.upper().replace("W0", "w0")
    train[1]["text"] = "=1+1 " + train[1]["text"]
    files = [rows.write_csv(Path(name), own) for name, own in (("train.csv", train), ("held.csv", held))]

    outcome = safetrain("audit", f"model={trainable_bert}", f"data={files[0]}", f"data.validation={files[1]}", *SHORT)

    suspects = table(outcome, "suspects.csv")
    assert list(suspects[0])[:7] == ["file", "line", "row", "label", "suggested", "score", "text"]
    assert {(each["file"], each["line"], each["label"], each["suggested"]) for each in suspects[:2]} == {
        ("train.csv", "7", "spam", "eggs"),
        ("held.csv", "5", "spam", "ham"),
    }
    assert len(suspects) == 110
    assert {train[5]["text"], f"'{train[1]['text']}"} <= {each["text"] for each in suspects}
    assert [(each["reason"], each["line"], each["other_file"]) for each in table(outcome, "duplicates.csv")] == [
        ("splits differ", "2", "held.csv")
    ]
    assert outcome.output.index("3 models, each trained for 25 steps") < outcome.output.index("fold 1/3")
    assert not outcome.model.exists()


def test_no_row_is_predicted_by_a_model_that_saw_it_or_its_copy(safetrain, trainable_bert, monkeypatch):
    data = rows.write_csv(Path("a.csv"), rows.labelled(12) * 2)
    trained, predicted = [], []
    predict_fold, run_step = audit.predict_fold, folds.run_step

    def step(job, *more):
        trained[len(predicted) :] = [set(job.splits["train"].values("row") % 12)]
        return run_step(job, *more)

    def fold(*arguments):
        outputs = predict_fold(*arguments)
        predicted.append({index % 12 for index in outputs["train"]})
        return outputs

    monkeypatch.setattr(folds, "run_step", step)
    monkeypatch.setattr(audit, "predict_fold", fold)

    safetrain("audit", f"model={trainable_bert}", f"data={data}", *SHORT, "train.max_steps=1").expect(0)

    assert [set(range(12)) - own for own in trained] == predicted
    assert list(map(len, predicted)) == [4, 4, 4]


def test_a_missing_label_of_several_is_found(safetrain, trainable_bert):
    made = [
        {"text": f"w{i % 3} w{i // 3 % 7 + 5} w{i // 21 + 20}", "labels": [["a"], ["b"], ["a", "b"]][i % 3]}
        for i in range(60)
    ]
    made[8]["labels"] = ["a"]

    outcome = safetrain("audit", f"model={trainable_bert}", f"data={rows.write_jsonl(Path('a.jsonl'), made)}", *SHORT)

    first = table(outcome, "suspects.csv")[0]
    assert (first["row"], first["label"], first["suggested"]) == ("8", "a", "a, b")


def test_a_wrong_tag_is_found_with_its_word(safetrain, char_bert):
    made = [*jobs.tagged(50), {"tokens": ["Di", "met", "Cyril"], "tags": ["B-PER", "O", "O"]}]

    outcome = safetrain("audit", f"model={char_bert}", f"data={rows.write_jsonl(Path('a.jsonl'), made)}", *SHORT)

    first = table(outcome, "suspects.csv")[0]
    assert [first[name] for name in ("line", "label", "suggested", "text")] == [
        "51",
        "Cyril: O",
        "Cyril: B-PER",
        "Di met Cyril",
    ]


def test_two_ranks_audit_a_mixture_as_one_does(safetrain, on_ranks, trainable_bert):
    files = [rows.write_csv(Path(f"{seed}.csv"), rows.labelled(15, seed=seed)) for seed in range(2)]
    command = [
        "audit",
        f"model={trainable_bert}",
        f"data=[{files[0]},{files[1]}]",
        "data.weights=[2,1]",
        "audit.folds=2",
    ]
    command += ["train.max_steps=2", "train.optimizer=sgd", "train.lr=0.1"]

    one, two = (
        {(each["file"], each["row"]): float(each["score"]) for each in table(run(*command), "suspects.csv")}
        for run in (safetrain, on_ranks)
    )

    assert (len(one), two) == (30, pytest.approx(one, abs=1e-4))


def test_a_task_without_classes_is_refused(safetrain, llama):
    data = rows.write_jsonl(Path("a.jsonl"), jobs.chats(9))

    assert (
        "audit cannot judge the labels of causal_lm"
        in safetrain("audit", f"model={llama}", f"data={data}").expect(2).output
    )


def test_near_duplicates_differ_in_a_few_characters():
    texts = [
        "My card has still not arrived, what now?",
        "Why was I charged?",
        "my  card has stil not arrived, what now?",
    ]

    assert [pair[:2] for pair in near_duplicates([*texts, "", "My card is lost, what now?", "ok", "OK"])] == [
        (0, 2),
        (5, 6),
    ]


@pytest.mark.parametrize(("settings", "rate"), [([], 3 / 16), (["adapter=lora"], 3 / 16), (["train.lr=1e-3"], 1e-3)])
def test_a_new_last_layer_learns_faster_unless_the_rate_is_given(
    safetrain, trainable_bert, reviews, monkeypatch, settings, rate
):
    rates = []
    run_step = folds.run_step

    def step(job, strategy, *more):
        result = run_step(job, strategy, *more)
        rates.append(max(group["lr"] for group in strategy.optimizer.param_groups))
        return result

    monkeypatch.setattr(folds, "run_step", step)

    safetrain(
        "audit",
        f"model={trainable_bert}",
        f"data={reviews}",
        "audit.folds=2",
        "train.max_steps=1",
        SHORT[-1],
        *settings,
    ).expect(0)

    assert rates == pytest.approx([rate] * 2)


def test_the_bag_of_words_counts_only_as_far_as_it_predicts_unseen_rows():
    rng = np.random.default_rng(0)
    labels, parts = rng.integers(2, size=300), np.arange(300) % 5
    tuned = np.eye(2)[np.where(rng.random(300) < 0.8, labels, 1 - labels)] * 0.6 + 0.2
    telling, unique = ([f"w{each}" for each in own] for own in (labels, range(300)))

    shares = [
        blended(tuned, bag_of_words_probabilities(texts, labels, parts, parts >= 0, 2), labels)[1]
        for texts in (telling, [f"{word} w{rng.integers(60)}x" for word in unique])
    ]

    assert (shares[0] > 0.5, shares[1]) == (True, 0)

"""Preference tuning and reward models."""

import math
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.support import jobs, models, rows
from tests.support.first_step import ONE_STEP, assert_same_step

PAIRS = jobs.preferences(8)
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
SHORT = ("train.max_steps=2", "data.validation_fraction=0", "checks.dry_run=false")
pytestmark = pytest.mark.slow


def data_of(made):
    return f"data={rows.write_jsonl(Path('rows.jsonl'), made)}"


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    config = models.llama_config(initializer_range=0.19)
    return models.save(tmp_path_factory.mktemp("other"), hf.LlamaForCausalLM, config, models.letters("<s> $A"))


def loss_in_trl(trainer_class, config_class, model, folder, made, settings=(), **arguments):
    options = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False, **dict(settings)}
    config = config_class("trl", per_device_train_batch_size=len(made), remove_unused_columns=False, **options)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    rows = datasets.Dataset.from_list(made)
    trainer = trainer_class(model=model, args=config, train_dataset=rows, processing_class=tokenizer, **arguments)
    return trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))


@pytest.mark.parametrize("fast_paths", [True, False])
def test_dpo_matches_trl(safetrain, llama, other, fast_paths):
    from trl import DPOConfig, DPOTrainer

    model, reference = map(hf.AutoModelForCausalLM.from_pretrained, (llama, other))
    settings = [f"preference.reference={other}", "data.separator=''", f"train.fast_paths={fast_paths}"]

    outcome = safetrain(f"model={llama}", data_of(PAIRS), *settings, *ONE_STEP)

    assert_same_step(outcome, model, loss_in_trl(DPOTrainer, DPOConfig, model, llama, PAIRS, ref_model=reference))
    assert ("a shared prompt computed once" in outcome.output) == fast_paths


@pytest.mark.parametrize("loss", ["orpo", "simpo"])
def test_the_losses_without_a_reference_match_trl(safetrain, llama, loss):
    from trl.experimental import cpo, orpo

    model = hf.AutoModelForCausalLM.from_pretrained(llama)
    classes = (orpo.ORPOTrainer, orpo.ORPOConfig) if loss == "orpo" else (cpo.CPOTrainer, cpo.CPOConfig)
    settings = {} if loss == "orpo" else {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0}

    outcome = safetrain(f"model={llama}", data_of(PAIRS), f"preference.loss={loss}", "data.separator=''", *ONE_STEP)

    assert_same_step(outcome, model, loss_in_trl(*classes, model, llama, PAIRS, settings))


@pytest.mark.parametrize("order", [1, -1])
def test_kto_matches_trl(safetrain, llama, other, order):
    """Of two rows, each is the other's mismatch on both sides. The KL estimate is positive in one order."""
    from trl import KTOConfig, KTOTrainer

    made = [
        {"prompt": "who?", "completion": "Ann", "label": True},
        {"prompt": "and?", "completion": "Di", "label": False},
    ]
    policy, frozen = (llama, other)[::order]
    model, reference = map(hf.AutoModelForCausalLM.from_pretrained, (policy, frozen))
    settings = [f"preference.reference={frozen}", "preference.undesirable_weight=2", "data.separator=''"]

    outcome = safetrain(f"model={policy}", data_of(made), *settings, *ONE_STEP)

    loss = loss_in_trl(KTOTrainer, KTOConfig, model, policy, made, {"undesirable_weight": 2.0}, ref_model=reference)
    assert_same_step(outcome, model, loss)


@pytest.mark.parametrize("good_first", [True, False])
def test_kto_mismatches_no_prompt_with_an_answer_to_it(prepared, llama, good_first):
    made = [{"prompt": f"q{i}?", "completion": f"{each}{i}", "label": each == "a"} for i in range(10) for each in "ab"]
    made.sort(key=lambda row: good_first and not row["label"])
    task, encoded = prepared(f"model={llama}", data_of(made))

    ids = task.collate(encoded, np.arange(len(made)), (0, 0)).inputs["mismatched_input_ids"]

    numbers = [re.findall(r"\d", task.spec.tokenizer.decode(each, skip_special_tokens=True)) for each in ids]
    assert all(of_prompt != of_answer for of_prompt, of_answer in numbers)


def test_a_reward_model_matches_trl(safetrain):
    from trl import RewardConfig, RewardTrainer

    config = models.llama_config(num_labels=1)
    folder = models.save(Path("scorer"), hf.LlamaForSequenceClassification, config, models.letters("<s> $A"))
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)

    outcome = safetrain(f"model={folder}", data_of(PAIRS), "data.separator=''", *ONE_STEP)

    assert_same_step(outcome, model, loss_in_trl(RewardTrainer, RewardConfig, model, folder, PAIRS))
    assert outcome.report["task"] == "reward"


def test_an_encoder_scores_the_prompt_and_an_answer_as_a_pair(safetrain, char_bert):
    outcome = safetrain(f"model={char_bert}", data_of(PAIRS), "train.max_steps=2", "train.lr=1e-2").expect(0)
    Path("new.csv").write_text("prompt,response\nwho?,Ann\n")

    [line] = safetrain("predict", f"model={outcome.model}", "data=new.csv").expect(0).predictions

    [served] = hf.pipeline("text-classification", str(outcome.model))([{"text": "who?", "text_pair": "Ann"}])
    assert line["prediction"] == pytest.approx(served["score"], abs=1e-5)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi", "chosen": "yes", "rejected": "no"},
        {"prompt": [user("hi")], "chosen": [answer("yes")], "rejected": [answer("no")]},
        {"chosen": [user("hi"), answer("yes")], "rejected": [user("hi"), answer("no")]},
        {"prompt": "hi", "chosen": [user("hi"), answer("yes")], "rejected": [user("hi"), answer("no")]},
        {"Question": "hi", "Chosen": "yes", "Rejected": "no"},
        {
            "conversations": [{"from": "human", "value": "hi"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ],
)
def test_each_layout_gives_the_same_rows(prepared, llama, row):
    Path("chat.jinja").write_text(TEMPLATE)

    task, encoded = prepared(f"model={llama}", "model.chat_template=chat.jinja", data_of([row]))

    found = encoded.record(0, ["input_ids", "labels", "rejected_input_ids", "rejected_labels"]).values()
    texts = [models.letters_of(ids[ids >= 0]) for ids in found]
    assert texts == ["[user]hi<end>[assistant]yes<end>", "yes<end>", "[user]hi<end>[assistant]no<end>", "no<end>"]
    assert task.name == "preference"


def test_texts_that_hold_their_prompt_part_before_a_word(prepared, llama):
    _, encoded = prepared(f"model={llama}", data_of([{"chosen": "Q: hi A: yes", "rejected": "Q: hi A: yet"}]))

    labels = encoded.record(0, ["labels"])["labels"]
    assert models.letters_of(labels[labels >= 0]) == " yes</s>"


@pytest.mark.parametrize(
    ("change", "settings", "code"),
    [
        ({"chosen": "Ann", "rejected": "Ann"}, [], "identical-pair"),
        ({"chosen": "o" * 40 + "a", "rejected": "o" * 40 + "b"}, ["data.max_length=40"], "identical-pair"),
        ({"prompt": "o" * 50}, ["data.max_length=40"], "no-target-tokens"),
        ({"rejected": None}, [], "malformed-row"),
    ],
)
def test_a_bad_pair_is_named_and_its_fix_works(safetrain, llama, change, settings, code):
    made = jobs.preferences(30)
    made[3] |= change
    job = ["prepare", f"model={llama}", data_of(made), *settings]

    outcome = safetrain(*job)

    assert [each["line"] for each in outcome.refused(code)["examples"]] == [4]
    safetrain(*job, *outcome.pasted(code)).expect(0)


def test_answers_to_two_prompts_are_refused(safetrain, llama):
    made = [{"chosen": [user(f"{i}"), answer("a")], "rejected": [user(f"{i or 'x'}"), answer("b")]} for i in range(9)]

    finding = safetrain("prepare", f"model={llama}", data_of(made)).refused("prompts-differ")

    assert [each["line"] for each in finding["examples"]] == [1]


def test_contradictions_and_a_preference_for_length_are_told(safetrain, llama):
    healthy = jobs.preferences(60)
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in healthy[:3]]
    longer = [row | {"chosen": row["chosen"] + " indeed"} for row in healthy]

    def run(made):
        return safetrain("prepare", f"model={llama}", data_of(made), "data.validation_fraction=0").expect(0)

    assert run(healthy).codes == []
    assert run(healthy + flipped).finding("contradicting-pairs")["count"] == 6
    assert "longer answer is the chosen one in 100%" in run(longer).finding("length-bias")["message"]


def test_dropout_is_off_and_the_reference_is_computed_once(safetrain, llama):
    job = [f"model={llama}", data_of(PAIRS), "model.config.attention_dropout=0.5", *SHORT]

    first, second = safetrain(*job).expect(0), safetrain(*job, "preference.beta=0.5").expect(0)

    assert first.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert "8 rows computed, and 0 taken" in first.output
    assert "0 rows computed, and 8 taken" in second.output
    assert hf.AutoConfig.from_pretrained(first.model).attention_dropout == 0.5
    assert (first.config["preference"]["loss"], first.config["train"]["lr"]) == ("dpo", 1e-6)
    assert first.codes == []


def test_noise_that_stays_in_training_is_told(safetrain, llama, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: torch.dropout(forward(self, x), 0.9, self.training))

    finding = safetrain(f"model={llama}", data_of(PAIRS), *SHORT).expect(0).finding("reference-mismatch")

    assert "should be ln 2" in finding["message"]


def test_a_collapse_of_both_answers_is_told(safetrain, llama):
    job = [f"model={llama}", data_of(PAIRS), "data.validation=rows.jsonl", "train.max_steps=6", "checks.dry_run=false"]

    assert "likelihood-collapsed" in safetrain(*job, "train.lr=1").expect(0).codes
    assert "likelihood-collapsed" not in safetrain(*job, "train.lr=1e-3").expect(0).codes


def test_a_score_that_is_read_at_the_padding_is_refused(safetrain, llama):
    config = hf.XLNetConfig(
        vocab_size=models.LETTERS, d_model=16, n_layer=1, n_head=2, d_inner=24, initializer_range=0.2
    )
    config.pad_token_id = models.PAD
    model = models.save(Path("xlnet"), hf.XLNetModel, config, models.letters())

    refused = safetrain("check", f"model={model}", "task=reward", data_of(PAIRS))

    assert "padding" in refused.refused("padding-changes-output")["message"]
    safetrain("check", f"model={llama}", "task=reward", data_of(PAIRS)).expect(0)


def test_each_source_of_a_mixture_keeps_its_form(prepared, llama):
    chat = {"chosen": [user("hi"), answer("yes")], "rejected": [user("hi"), answer("no")]}
    rows.write_jsonl(Path("plain.jsonl"), [{"chosen": "Q: hi A: yes", "rejected": "Q: hi A: no"}])
    rows.write_jsonl(Path("chats.jsonl"), [chat])

    _, encoded = prepared(f"model={llama}", "data=[plain.jsonl,chats.jsonl]")

    texts = [models.letters_of(encoded.record(index, ["input_ids"])["input_ids"]) for index in (0, 1)]
    assert texts == ["<s>Q: hi A: yes</s>", "<s>### User:\nhi\n### Assistant:\nyes</s>\n"]


def test_pairs_that_hold_one_prompt_stay_on_one_side(prepared_splits, llama):
    made = [{"chosen": f"Q: {i % 10}\nA: {i} yes", "rejected": f"Q: {i % 10}\nA: {i} no"} for i in range(40)]

    splits = prepared_splits(f"model={llama}", data_of(made), "data.validation_fraction=0.3")

    train, held_out = ({row % 10 for row in rows.values("row").tolist()} for rows in splits.values())
    assert (len(train), len(held_out)) == (7, 3)


def test_a_cut_from_the_left_spares_the_shorter_answer(prepared, llama):
    row = {"prompt": "0123456789" * 2, "chosen": "a" * 90, "rejected": "bcd"}

    _, encoded = prepared(f"model={llama}", data_of([row]), "data.max_length=20", "data.overlong=truncate_left")

    texts = map(models.letters_of, encoded.record(0, ["input_ids", "rejected_input_ids"]).values())
    assert list(texts) == ["<s>6789\n" + "a" * 14, "<s>6789\nbcd</s>"]


def test_images_are_not_left_out_unasked(safetrain, llama):
    job = ["prepare", f"model={llama}", data_of([row | {"image": "a.png"} for row in PAIRS])]

    outcome = safetrain(*job)

    assert "images in the column image" in outcome.refused("unused-column")["message"]
    safetrain(*job, *outcome.pasted("unused-column")).expect(0)

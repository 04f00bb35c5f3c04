import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.support import jobs, models, rows


def changed(outcome, folder):
    before, after = load_file(folder / "model.safetensors"), outcome.weights
    return {name for name in after if name not in before or not after[name].equal(before[name])}


def test_a_tied_head_is_trained_and_the_embedding_matrix_is_not(safetrain, llama, tmp_path):
    outcome = safetrain(
        f"model={llama}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', jobs.chats(9))}", "adapter=head"
    )

    assert changed(outcome.expect(0), llama) == {"lm_head.weight"}
    assert hf.AutoConfig.from_pretrained(outcome.model).tie_word_embeddings is False


def test_lora_changes_its_targets_and_the_head_alone(safetrain, bert_classifier, reviews):
    command = [f"model={bert_classifier}", f"data={reviews}", "adapter=lora", "adapter.merge=true"]

    outcome = safetrain(*command, "adapter.targets=[query]", "adapter.r=2").expect(0)

    query = "bert.encoder.layer.0.attention.self.query.weight"
    assert changed(outcome, bert_classifier) == {query, "classifier.weight", "classifier.bias"}
    update = outcome.weights[query] - load_file(bert_classifier / "model.safetensors")[query]
    assert torch.linalg.matrix_rank(update, rtol=1e-2) <= 2


def test_a_misspelt_target_is_refused_beside_a_right_one(safetrain, bert, reviews):
    outcome = safetrain(f"model={bert}", f"data={reviews}", "adapter=lora", "adapter.targets=[query,vaule]").expect(2)

    assert "vaule" in outcome.output
    assert "query, key, value" in outcome.output


@pytest.mark.parametrize("tied", [True, False])
def test_new_embedding_rows_are_trained_and_saved_in_the_adapter(safetrain, tmp_path, tied):
    tokenizer = models.letters("<s> $A")
    folder = models.save(
        tmp_path / "own", hf.LlamaForCausalLM, models.llama_config(tie_word_embeddings=tied), tokenizer
    )
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    path = rows.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": " <new>b"}] * 4)
    command = [
        f"model={folder}",
        f"data={path}",
        f"data.validation={path}",
        "adapter=lora",
        "model.resize_embeddings=true",
    ]

    trained = safetrain(*command, "train.lr=3e-2", "train.max_steps=20", "eval.every=20", "device=cpu").expect(0)

    model, ids = (
        peft.AutoPeftModelForCausalLM.from_pretrained(trained.model),
        tokenizer("a <new>b</s>", return_tensors="pt")["input_ids"],
    )
    loss = model(ids, labels=torch.cat([torch.full((1, 2), -100), ids[:, 2:]], dim=1)).loss.item()
    assert loss == pytest.approx(trained.report["metrics"]["validation"]["loss"], abs=1e-5)
    assert loss < trained.steps[0]["loss"] / 2
    scored = safetrain("eval", f"model={trained.model}", f"data={path}", "device=cpu").expect(0)
    assert scored.report["metrics"]["test"]["loss"] == pytest.approx(loss, abs=1e-5)

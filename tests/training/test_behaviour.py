"""The command's behavioural tests and monitor."""

import pytest
import torch
import transformers as hf

from tests.support import models, rows

pytestmark = pytest.mark.slow


class WithSoftmax(hf.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, labels=None):
        output = super().forward(input_ids, attention_mask)
        loss = None if labels is None else torch.nn.functional.cross_entropy(output.logits.softmax(-1), labels)
        return type(output)(loss, output.logits)


class SeesAhead(hf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        everything = torch.ones(len(input_ids), 1, input_ids.shape[1], input_ids.shape[1], dtype=torch.bool)
        return super().forward(input_ids, everything, labels=labels)


def test_a_custom_loss_that_gets_probabilities_is_refused(safetrain, bert, reviews):
    outcome = safetrain(
        "check", f"model={bert}", f"data={reviews}", f"model._target_={__name__}.WithSoftmax", "train.fast_paths=false"
    )

    assert outcome.expect(3).codes == ["wrong-loss-input"]


def test_a_custom_model_that_sees_ahead_is_refused(safetrain, llama, tmp_path):
    data = rows.write_csv(tmp_path / "texts.csv", [{"text": row["text"]} for row in rows.labelled(40)])
    command = ["check", f"model={llama}", f"data={data}", "task=causal_lm", "train.fast_paths=false"]

    assert "target-leak" not in safetrain(*command).expect(0).codes
    assert "target-leak" in safetrain(*command, f"model._target_={__name__}.SeesAhead").expect(3).codes


@pytest.mark.parametrize(
    ("rate", "codes"), [(1e-3, []), (3, ["learning-rate-too-high"]), (1e-11, ["batch-not-learnt"])]
)
def test_an_unusual_rate_is_tried_on_one_batch(safetrain, bert, reviews, rate, codes):
    assert (
        safetrain("check", f"model={bert}", f"data={reviews}", f"train.lr={rate}", "train.max_steps=20").expect(0).codes
        == codes
    )


def test_a_run_that_learns_nothing_says_so(safetrain, tmp_path):
    model = models.save(tmp_path / "model", hf.BertModel, models.bert_config(), models.tokenizer())
    data = rows.write_csv(tmp_path / "noise.csv", rows.labelled(300))

    outcome = safetrain(
        f"model={model}", f"data={data}", "train.max_steps=60", "train.lr=1e-11", "checks.dry_run=false"
    )

    expected = {"loss-at-chance", "predictions-collapsed", "updates-round-away", "baseline-not-beaten"}
    assert set(outcome.expect(0).codes) == expected
    assert outcome.output.count("warning[loss-at-chance]") == 1

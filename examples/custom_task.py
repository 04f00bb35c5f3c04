"""A task of your own: a model that scores the better of two answers higher.

Run it in this folder, on a file with the columns prompt, chosen and rejected:
    safetrain model=minilm data=pairs.jsonl task=custom_task.PairwiseRanking eval.metric=accuracy eval.keep_best=true
"""

import safetrain


class PairwiseRanking(safetrain.Task):
    auto_class = "AutoModelForSequenceClassification"
    columns = ("prompt", "chosen", "rejected")
    metrics = (safetrain.Metric("accuracy"), safetrain.Metric("regret", lower_is_better=True))

    def configure_model(self, config):
        config.num_labels = 1

    def encode_row(self, row):
        if row["chosen"] == row["rejected"]:
            raise ValueError("chosen and rejected are the same")  # safetrain names the file and the line.
        return {f"{side}_input_ids": self._encode(row["prompt"], row[side]) for side in ("chosen", "rejected")}

    def _encode(self, prompt, answer):
        return self.tokenizer(prompt, answer, truncation=True, max_length=self.max_length)["input_ids"]

    def compute(self, model, inputs):
        def score(side):
            output = model(input_ids=inputs[f"{side}_input_ids"], attention_mask=inputs[f"{side}_attention_mask"])
            return output.logits[:, 0].float()

        margin = score("chosen") - score("rejected")
        losses = (-margin).logaddexp(margin.new_zeros(()))  # Minus the logarithm of the sigmoid.
        return losses, margin

    def compute_metrics(self, predictions, rows):
        return {
            "accuracy": sum(margin > 0 for margin in predictions) / len(predictions),
            "regret": sum(max(-margin, 0) for margin in predictions) / len(predictions),
        }

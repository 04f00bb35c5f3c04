"""One line added to a script that uses a Trainer. Its labels count from 1, and the head has two outputs."""

import tempfile

from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import safetrain


def train(first_label):
    model = BertForSequenceClassification(BertConfig(vocab_size=500, hidden_size=24, num_hidden_layers=1))
    rows = [{"input_ids": [101, 200 + i % 2, 102], "label": first_label + i % 2} for i in range(64)]
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(model, TrainingArguments(folder, num_train_epochs=1, disable_tqdm=True), train_dataset=rows)
        return safetrain.guard(trainer).train()  # It was: trainer.train()


try:
    train(first_label=1)
except safetrain.SafetrainError as error:
    print(error)
print(f"trained; loss {train(first_label=0).training_loss:.3f}")

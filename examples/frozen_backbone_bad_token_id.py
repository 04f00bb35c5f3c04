"""A frozen RoBERTa under a head of one's own, on rows that were tokenised and saved earlier. One row has a bad id."""

import tempfile

import datasets
import torch
from torch.utils.data import DataLoader
from transformers import RobertaConfig, RobertaModel

import safetrain


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = RobertaConfig(vocab_size=500, hidden_size=24, num_hidden_layers=1, intermediate_size=24)
        self.backbone = RobertaModel(config).requires_grad_(False)
        self.head = torch.nn.Linear(24, 2)

    def forward(self, input_ids, label):
        return torch.nn.functional.cross_entropy(self.head(self.backbone(input_ids).pooler_output), label)


rows = [{"input_ids": [0, 10 + i, 11 + i, 2], "label": i % 2} for i in range(200)]
rows[137]["input_ids"][2] = 503  # A token that was added to the tokenizer.
with tempfile.TemporaryDirectory() as folder:
    datasets.Dataset.from_list(rows).save_to_disk(folder)
    data = datasets.load_from_disk(folder, keep_in_memory=True).with_format("torch")

model = Classifier()
loader = DataLoader(data, batch_size=16, shuffle=True)
print(safetrain.check(model, loader))

data = data.filter(lambda row: row["input_ids"].max() < 500)
loader = DataLoader(data, batch_size=16, shuffle=True)
safetrain.check(model, loader).raise_on_error()
optimizer = torch.optim.AdamW(model.head.parameters())
for batch in loader:
    (loss := model(**batch)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(f"trained; loss {loss.item():.3f}")

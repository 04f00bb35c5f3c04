"""A BERT that asks for its own parameters, under DataParallel. The finding needs no GPU; the crash needs two."""

import torch
from transformers import BertConfig, BertForSequenceClassification

import safetrain


class Classifier(BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, labels):
        attention_mask = attention_mask.to(dtype=next(self.parameters()).dtype)
        return super().forward(input_ids, attention_mask, labels=labels).loss


device = "cuda" if torch.cuda.is_available() else "cpu"
model = Classifier(BertConfig(vocab_size=500, hidden_size=24, num_hidden_layers=1, intermediate_size=24)).to(device)
rows = [{"input_ids": torch.randint(5, 500, (8,)), "attention_mask": torch.ones(8), "labels": i % 2} for i in range(65)]
print(safetrain.check(torch.nn.DataParallel(model), rows))

parallel = safetrain.DataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
safetrain.check(parallel, rows).raise_on_error()
for batch in torch.utils.data.DataLoader(rows, batch_size=16):
    (loss := parallel(**{name: each.to(device) for name, each in batch.items()}).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"trained; loss {loss.item():.3f}")

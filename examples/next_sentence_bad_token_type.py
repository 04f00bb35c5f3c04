"""Continued BERT pre-training in a loop of one's own, with a positional call. Four tables could be the one overrun."""

import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForPreTraining

import safetrain

model = BertForPreTraining(BertConfig(vocab_size=500, hidden_size=24, num_hidden_layers=1, intermediate_size=24))
ids = torch.randint(5, 500, (200, 12))
is_next = torch.arange(200) % 2
segments = (torch.arange(12) >= 6).long().repeat(200, 1)
segments[137, 9:] = 2  # A third sentence.
data = TensorDataset(ids, segments, ids.masked_fill(torch.arange(12) % 6 > 0, -100), is_next)


def loss_of(model, batch):
    ids, segments, labels, is_next = batch
    return model(ids, None, segments, labels=labels, next_sentence_label=is_next).loss


print(safetrain.check(model, data, forward=loss_of))

segments.clamp_(max=1)
safetrain.check(model, data, forward=loss_of).raise_on_error()
optimizer = torch.optim.AdamW(model.parameters())
for batch in DataLoader(data, batch_size=32):
    (loss := loss_of(model, batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"trained; loss {loss.item():.3f}")

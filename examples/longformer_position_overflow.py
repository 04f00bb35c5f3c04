"""Longformer from scratch on bytes, with a masking collator of one's own: 1026 positions hold only 768 tokens."""

import torch
from transformers import LongformerConfig, LongformerForMaskedLM

import safetrain

PAD = 257
MASK = 258


def build(positions):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 24, "attention_window": 32}
    return LongformerForMaskedLM(
        LongformerConfig(vocab_size=261, pad_token_id=PAD, max_position_embeddings=positions, **sizes)
    )


def collate(rows):
    ids = torch.tensor([list(row) for row in rows])
    hidden = torch.rand(ids.shape) < 0.15
    return {"input_ids": ids.masked_fill(hidden, MASK), "labels": ids.masked_fill(~hidden, -100)}


rows = [bytes((i * at) % 256 for at in range(1024)) for i in range(8)]
print(safetrain.check(build(1026), rows, collator=collate, batch_size=2))

model = build(1282)
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(rows, 2, collate_fn=safetrain.ValidatedCollator(collate, model)):
    (loss := model(**batch).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"trained; loss {loss.item():.3f}")

"""Training in plain torch and transformers, one whole batch a step, to compare with."""

import torch
import transformers as hf

from safetrain.training.plan import Plan
from tests.support.models import PAD


def padded(rows):
    def stack(name, fill):
        cells = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(cells, True, fill) if cells[0].dim() else torch.stack(cells)

    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    batch = {name: stack(name, {"input_ids": PAD, "labels": -100}.get(name, 0)) for name in rows[0]}
    return {"attention_mask": (torch.arange(lengths.max()) < lengths[:, None]).long(), **batch}


def train_plainly(model, rows, batch_size, steps, optimizer, max_norm):
    """The loss and gradient norm of each step. Only the order of the rows is safetrain's."""
    plan, schedule = Plan(len(rows), batch_size, 0, steps), hf.get_linear_schedule_with_warmup(optimizer, 0, steps)
    losses, norms = [], []
    model.train()
    for step in range(1, steps + 1):
        loss = model(**padded([rows[i] for i in plan.rows(step)])).loss
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm).item())
        losses.append(loss.item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return losses, norms

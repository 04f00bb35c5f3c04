"""Proving each fast path against the plain padded forward pass, on the user's model and rows."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safetrain.data.rows import Ints
from safetrain.findings import Finding
from safetrain.findings.text import describe_error
from safetrain.models.layers import stacked_layers
from safetrain.strategies.base import Engine, batch_norms
from safetrain.tasks.batch import Batch
from safetrain.training.fast_paths import DESCRIPTIONS, FastPaths
from safetrain.training.job import Job
from safetrain.training.memory import is_out_of_memory

# Relative differences beyond rounding, of the loss and of the last layer's output.
_EXACT, _ROUGH = (2e-5, 1e-3), (2e-2, 5e-2)
_BUILDS_ON = {"one_kernel": "padding_free", "in_chunks": "targets_only", "scored_only": "padding_free"}


@dataclass(frozen=True)
class _Result:
    loss: float
    hidden: Tensor | None
    has_other_losses: bool


def choose_fast_paths(job: Job, engine: Engine, candidates: FastPaths) -> tuple[FastPaths, list[Finding]]:
    """Every rank runs the same rows, in evaluation mode and with no gradient, and a path must pass on all."""
    if candidates == FastPaths():
        return candidates, []
    engine.set_training(False)
    indices = _rows_to_try(job)
    batch = job.collate(job.splits["train"], indices, (0, 0))
    halves = [job.collate(job.splits["train"], part, (0, 0)) for part in np.array_split(indices, min(len(indices), 2))]
    has_padding = bool(np.ptp(job.lengths["train"], axis=0).any())
    candidates = replace(candidates, padding_free=candidates.padding_free and has_padding)
    chosen, found = FastPaths(), []
    plain = _attempt(job, engine, [batch], chosen)
    for name in (field.name for field in fields(FastPaths) if getattr(candidates, field.name)):
        if name in _BUILDS_ON and not getattr(chosen, _BUILDS_ON[name]):
            continue
        trying = replace(chosen, **{name: True, "one_kernel": name == "one_kernel"})
        fast = _attempt(job, engine, halves if name == "by_length" else [batch], trying)
        why = _objection(job, engine, name, plain, fast)
        if not engine.agree(why is not None)[0]:
            chosen = replace(chosen, **{name: True})
        elif name == "scored_only":
            continue  # Many a head reads every token, which is worth no note.
        elif name != "by_length" or isinstance(plain, Exception) or isinstance(fast, Exception):
            message = f"this run goes without {DESCRIPTIONS[name]}"
            found.append(Finding("fast-path-off", "note", message, why=why or "another rank saw a difference"))
        elif not batch_norms(engine.model):
            message = "a row's loss depends on the other rows of its forward pass, so steps are split only for memory"
            found.append(
                Finding(
                    "batch-dependent-loss",
                    "warning",
                    message,
                    "nothing; the number of ranks changes the result a little",
                    why or "",
                )
            )
    return chosen, found


def _rows_to_try(job: Job) -> Ints:
    """Up to three short rows of different lengths that may share a batch, longest first."""
    sizes, shapes = job.lengths["train"].sum(axis=1), job.shapes["train"]
    alike = np.flatnonzero(shapes == shapes[sizes.argmin()])
    firsts = alike[np.unique(sizes[alike], return_index=True)[1]]
    rows = firsts[np.unique([0, (len(firsts) + 2) // 4, len(firsts) // 2])] if len(firsts) > 1 else alike[:2]
    while len(rows) > 2 and len(rows) * sizes[rows[-1]] > job.token_budget:
        rows = rows[:-1]
    return np.ascontiguousarray(rows[::-1])


def _attempt(job: Job, engine: Engine, batches: list[Batch], paths: FastPaths) -> _Result | Exception:
    seen: list[Any] = []

    def run(**inputs: Any) -> Any:
        output = engine.model(**inputs)
        names = [name for name in output if name.endswith("_loss")] if isinstance(output, Mapping) else []
        seen.extend(names)
        return output

    last = stacked_layers(engine.model)[-1:] if job.task.head.reads_text and not job.task.has_targets else []
    hooks = [layer.register_forward_hook(lambda _, __, output: seen.append(output)) for layer in last]
    try:
        # The one kernel exists only in half precision. All else is compared as exactly as the weights allow.
        with torch.no_grad(), engine.autocast() if paths.one_kernel or _is_rough(job, engine) else nullcontext():
            terms = [paths.loss_terms(job.task, run, engine.placed(batch), 0, on_trial=True) for batch in batches]
    except Exception as error:  # A model that a path does not suit may raise anything.
        is_plain = paths in (FastPaths(), FastPaths(by_length=True))
        if engine.in_lockstep if is_out_of_memory(error) else is_plain:
            raise  # That is no fault of a path's.
        return error.with_traceback(None)
    finally:
        for hook in hooks:
            hook.remove()
    loss = sum(float(term) for each in terms for term in each.values())
    states = [each[0] if isinstance(each, tuple) else each for each in seen if not isinstance(each, str)]
    mask, hidden = batches[0].inputs.get("attention_mask"), None
    if len(states) == 1 and isinstance(states[0], Tensor) and mask is not None and states[0].shape[:2] == mask.shape:
        hidden = states[0].float().cpu()[mask != 0]
    return _Result(loss, hidden, any(isinstance(each, str) for each in seen))


def _is_rough(job: Job, engine: Engine) -> bool:
    sharded = engine.shards_state and engine.hardware.half_dtype is not None
    return sharded or any(each.dtype in (torch.float16, torch.bfloat16) for each in engine.model.parameters())


def _objection(
    job: Job, engine: Engine, name: str, plain: _Result | Exception, fast: _Result | Exception
) -> str | None:
    if isinstance(plain, Exception):
        return f"the plain forward pass to compare with raised {describe_error(plain)}"
    if isinstance(fast, Exception):
        return f"the model raised {describe_error(fast)}"
    rough = (
        _is_rough(job, engine)
        or name == "one_kernel"
        or (engine.hardware.device.type != "cpu" and not job.task.head.reads_text)
    )
    loss_tolerance, hidden_tolerance = _ROUGH if rough else _EXACT
    if plain.has_other_losses:
        return "the model adds a loss of its own, such as a router's"
    if name == "by_length" and any(not each.affine or each.weight.requires_grad for each in batch_norms(engine.model)):
        return "the model normalises over each batch"
    if name == "targets_only" and rough and (job.config.model.target or job.config.model.trust_remote_code):
        return "in half precision a loss of the model's own could not be told from the usual one"
    if not abs(fast.loss - plain.loss) <= loss_tolerance * max(abs(plain.loss), 1):
        return f"the loss of a few rows would be {fast.loss:.6g}, and is {plain.loss:.6g}"
    if name == "scored_only":
        # Skipped tokens are NaN in the trial. A loss that is the same without them has read none.
        return None if fast.hidden is not None and fast.hidden.isnan().any() else "no token was skipped"
    if plain.hidden is None or fast.hidden is None:
        return None
    change = float((fast.hidden - plain.hidden).norm() / plain.hidden.norm())
    return None if change <= hidden_tolerance else f"the last layer's output would differ by {change:.1%}"

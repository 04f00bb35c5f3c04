"""Writing model/, and proving that what was written is what was trained."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safetrain.commands.session import Session
from safetrain.findings import refusal
from safetrain.findings.text import describe_error, listed
from safetrain.models.export import export, export_encoding, needs_frozen_weights
from safetrain.models.hub import load_config
from safetrain.models.memory import is_out_of_memory
from safetrain.models.weights import instantiate
from safetrain.strategies.base import Strategy
from safetrain.tasks.core.batch import Batch
from safetrain.training.checkpoint.manager import is_spoilt
from safetrain.training.job import Job

# The export runs on the CPU. Its outputs may differ by the first figure, and by the second times their size.
_TOLERANCES = {"same": (1e-5, 1e-3), "another device": (1e-3, 2e-2), "half precision": (5e-2, 0.15)}
_KEPT = "the last checkpoint holds the trained weights; please report this"


def save_model(session: Session, job: Job, strategy: Strategy, name: str | None) -> None:
    """Every rank takes part, and rank 0 writes. With no name the files are thrown away unread."""
    session.group.activity.step = None  # Writing may take long, and is no step.
    task = job.task
    shortest = job.lengths["train"].sum(axis=1).argmin(keepdims=True)
    batch = job.collate(job.splits["train"], shortest, (0, 0))
    strategy.set_training(False)
    with torch.no_grad(), strategy.autocast():
        expected = _scores(strategy.model, task.model_inputs(strategy.placed(batch))) if name else None
    state = strategy.full_state_dict(needs_frozen_weights(task.spec, job.config))
    if session.world.is_main:
        spoilt = [key for key, tensor in state.items() if is_spoilt(key, tensor, strategy)] if name else []
        if spoilt:
            raise refusal("non-finite-step", f"{spoilt[0]} is not finite, so the model was not saved", "lower train.lr")
        with session.folder.staging(name) as staged:
            export(strategy.model, state, task.spec, task.head, job.config, staged)
            export_encoding(task.spec, task.preprocessing_config(), staged)
            del state
            if expected is not None:
                _read_back(job, staged, batch, expected, strategy.weight_dtype)
    # The others wait here, with no time-out, and not in their next collective.
    session.group.exchange("saved")


def _scores(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    output = model(**inputs)
    values = output.values() if isinstance(output, Mapping) else output
    scores: Tensor = next(each for each in values if isinstance(each, Tensor) and each.dim())
    return scores.float().cpu().nan_to_num(0, 0, 0)


def _read_back(job: Job, folder: Path, batch: Batch, expected: Tensor, dtype: torch.dtype | None) -> None:
    """Loads the export as a user would, with its weights rounded to `dtype` if the strategy's were."""
    spec = job.task.spec
    config = job.config
    settings = spec.settings.model_copy(
        update={"name": str(folder), "pretrained": True, "config": {}, "revision": None, "attention": None}
    )
    try:
        saved = replace(spec, settings=settings, config=load_config(settings), resized_from=None)
        model, missing = instantiate(saved, job.task.head, dtype or torch.float32)
        with torch.no_grad():
            found = _scores(model.eval(), job.task.model_inputs(batch.cast(dtype)))
        difference = float((found - expected).square().mean().sqrt())
    except Exception as error:  # Whatever a user's own loading would meet.
        if is_out_of_memory(error):
            raise
        raise refusal(
            "export-mismatch", "the exported model cannot be loaded and run", _KEPT, describe_error(error)
        ) from error
    lost = [name for name in missing if name in dict(model.named_parameters()) and name not in spec.fixed]
    if lost:
        raise refusal("export-mismatch", f"the exported model lacks {listed(lost, 3)}", _KEPT)
    kind = (
        "half precision" if config.train.precision != "fp32" else "same" if config.device == "cpu" else "another device"
    )
    floor, share = _TOLERANCES[kind]
    size = float(expected.square().mean().sqrt())
    if not difference <= floor + share * size:
        why = f"for one row its outputs differ by {difference:.3g}, where their size is {size:.3g}"
        raise refusal("export-mismatch", "the exported model is not the one that was trained", _KEPT, why)

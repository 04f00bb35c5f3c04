"""Verifying each fast path against the plain padded pass, on the user's model and rows."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from safetrain.data.rows import Ints
from safetrain.findings import Finding
from safetrain.findings.text import describe_error
from safetrain.models.memory import is_out_of_memory, release_memory
from safetrain.strategies.base import Strategy, batch_norms
from safetrain.tasks.core.batch import IGNORED, Batch
from safetrain.training.fast_paths.measurement import Measurement, Pass, measure
from safetrain.training.fast_paths.paths import DESCRIPTIONS, FastPaths, distinct_tokens
from safetrain.training.fast_paths.target_head import measure_transform
from safetrain.training.job import Job

# Each path with those that it needs, in the order of verification. The head's paths treat every token alike, and their
# reference holds all logits, so they are verified on short rows. Attention's paths are verified on the longest.
_ON_SHORT_ROWS = {"length_sorted": (), "host_masks": (), "labelled_logits": (), "chunked_loss": ("labelled_logits",)}
_ON_LONG_ROWS = {
    "padding_free": (),
    "varlen_attention": ("padding_free", "host_masks"),
    "shared_prefixes": ("padding_free",),
    "sparse_last_layer": ("padding_free",),
}
_SHORT_ROW = 256
_PARTS = {"loss": "the loss", "hidden": "the last layer's output", "gradient": "the gradient"}
# Relative differences that always pass.
_NEGLIGIBLE = {"loss": 2e-5, "hidden": 1e-3, "gradient": 1e-3}
# A path may be this many times as far from the plain pass as that moves under noise of one rounding error.
_NOISE_MARGIN = 4


@dataclass
class _Reference:
    run: Pass
    result: Measurement | Exception
    noise: dict[str, float] | None = None


class Verifier:
    """Every rank runs the same rows, and a path must pass on all.

    In training it runs backward passes. These change a sharded `strategy`'s optimizer, so it must not train afterwards.
    """

    def __init__(self, job: Job, new_strategy: Callable[[], Strategy]) -> None:
        self.strategy = new_strategy()
        self._job = job
        self._new_strategy = new_strategy
        self._split = next(iter(job.splits))
        self._trains = job.task.purpose == "train"
        self._chosen = FastPaths()
        self._findings: list[Finding] = []

    def choose(self, candidates: FastPaths) -> tuple[FastPaths, list[Finding]]:
        if candidates == FastPaths():
            return candidates, []
        # Compiling these passes would take longer than running them.
        with torch.compiler.set_stance("force_eager") if self._job.config.train.compile else nullcontext():
            self._verify_on_short_rows(candidates)
            self._verify_on_long_rows(candidates)
        if self._trains and not self.strategy.in_lockstep:
            self.strategy.abandon_step()  # DDP remembers which parameters were used, until it has reduced them.
            self.strategy.zero_grad()
        return self._chosen, self._findings

    def _verify_on_short_rows(self, candidates: FastPaths) -> None:
        rows = self._short_rows()
        batch = self._cropped(self._collate(rows))
        halves = [self._cropped(self._collate(part)) for part in np.array_split(rows, min(len(rows), 2))]
        reference = self._exact_reference(batch)
        for name in _ON_SHORT_ROWS:
            if self._is_due(name, candidates):
                self._verify(name, reference, halves if name == "length_sorted" else [batch])

    def _verify_on_long_rows(self, candidates: FastPaths) -> None:
        rows = self._long_and_short_row()
        if not candidates.padding_free or not len(rows):
            return
        batch = self._collate(rows)
        # A row at a time, each padded as in the batch, takes no more memory than the packed rows do.
        reference = self._reference(Pass(batch.split(2), self._chosen, autocast=True, backward=self._trains))
        if candidates.shared_prefixes and distinct_tokens(batch) is None:
            candidates = replace(candidates, shared_prefixes=False)  # These rows could not show it to be wrong.
        for name in _ON_LONG_ROWS:
            if self._is_due(name, candidates):
                self._verify(name, reference, [batch])

    def _is_due(self, name: str, candidates: FastPaths) -> bool:
        needed = (_ON_SHORT_ROWS | _ON_LONG_ROWS)[name]
        return getattr(candidates, name) and all(getattr(self._chosen, each) for each in needed)

    def _collate(self, rows: Ints) -> Batch:
        return self._job.collate(self._job.splits[self._split], rows, (0, 0))

    def _cropped(self, batch: Batch) -> Batch:
        """Cuts a language model's rows short. All logits of even the shortest rows may not fit in memory."""
        task = self._job.task
        is_language_model = task.head.is_lm_head and task.can_be_cropped and not task.has_decoder_labels
        if not is_language_model or batch.inputs["input_ids"].shape[1] <= _SHORT_ROW:
            return batch
        arrays = {
            name: (each[:, :_SHORT_ROW] if each.dim() > 1 else each).numpy() for name, each in batch.inputs.items()
        }
        lost_its_targets = (arrays["labels"] == IGNORED).all(axis=1, keepdims=True) & (arrays["attention_mask"] != 0)
        arrays["labels"] = np.where(lost_its_targets, arrays["input_ids"], arrays["labels"])
        return task.batch_of(
            arrays, batch.row_tokens.clip(max=_SHORT_ROW), self._job.splits[self._split], batch.indices
        )

    def _distinct_lengths(self) -> tuple[Ints, Ints]:
        """Returns one row of each length among those that may share a batch, shortest first, and their lengths."""
        rows = self._job.rows_of_each_length(self._split)
        return rows, np.unique(self._job.lengths[self._split][rows].sum(axis=1))

    def _short_rows(self) -> Ints:
        """Returns up to three short rows, longest first."""
        rows, lengths = self._distinct_lengths()
        if len(lengths) == 1:
            return rows
        places = np.unique([0, (len(rows) + 2) // 4, len(rows) // 2])
        if len(places) * lengths[places[-1]] > self._job.token_budget:
            places = places[:2]
        return np.ascontiguousarray(rows[places[::-1]])

    def _long_and_short_row(self) -> Ints:
        """Returns the longest row that can ever share a pass, and the shortest; or none if all are equally long."""
        rows, lengths = self._distinct_lengths()
        if len(lengths) == 1:
            return rows[:0]
        longest = max(int(np.count_nonzero(lengths + lengths[0] <= self._job.token_budget)) - 1, 1)
        return rows[[longest, 0]]

    def _exact_reference(self, batch: Batch) -> _Reference:
        """Measures the plain pass without autocast, unless the model needs it, as flash attention does."""
        run = Pass([batch], FastPaths(), autocast=True, backward=self._trains)
        if self.strategy.hardware.half_dtype and not self._has_half_weights():
            exact = replace(run, autocast=False)
            result = self._attempt(exact)
            if not self.strategy.all_reduce_max(isinstance(result, Exception))[0]:
                return _Reference(exact, result)
        return self._reference(run)

    def _reference(self, run: Pass) -> _Reference:
        result = self._attempt(run)
        if isinstance(result, Exception) and run.paths == FastPaths() and not is_out_of_memory(result):
            raise result  # The model fails with no fast path on.
        return _Reference(run, result)

    def _attempt(self, run: Pass) -> Measurement | Exception:
        self._job.group.activity.tick()
        try:
            return measure(self._job, self.strategy, run)
        except Exception as error:  # A model that a path does not suit may raise anything.
            if self.strategy.in_lockstep and is_out_of_memory(error):
                raise  # The other ranks may be inside this pass's collectives.
            failure = error if run.paths == FastPaths() and not is_out_of_memory(error) else error.with_traceback(None)
        if self.strategy.in_lockstep:
            self._replace_strategy()
        else:
            self.strategy.zero_grad()
        return failure

    def _replace_strategy(self) -> None:
        """A pass that raises leaves a sharded model half way through it."""
        self.strategy.close()
        del self.strategy
        release_memory()
        self.strategy = self._new_strategy()

    def _verify(self, name: str, reference: _Reference, batches: list[Batch]) -> None:
        paths = replace(self._chosen, **{name: True})  # type: ignore[arg-type]
        if name == "chunked_loss":
            # If this raises, the chunks are verified with no transform, and that says what is wrong.
            with torch.no_grad(), self.strategy.autocast(), suppress(ValueError, IndexError):
                inputs = self._job.task.model_inputs(self.strategy.placed(batches[0]))
                paths = replace(paths, logit_transform=measure_transform(self.strategy.model, inputs))
        run = replace(reference.run, batches=batches, paths=paths)
        if name == "sparse_last_layer" and not self._reads_only_scored_tokens(run):
            return  # Many a head reads every token, which is worth no note.
        result = self._attempt(run)
        if name == "sparse_last_layer" and isinstance(result, Measurement):
            result = replace(result, hidden=None)
        why = self._objection(name, reference, result)
        if not self.strategy.all_reduce_max(why is not None)[0]:
            self._chosen = paths
        elif name != "length_sorted" or not _is_finite(reference.result) or isinstance(result, Exception):
            message = f"a fast path is switched off: {DESCRIPTIONS[name]}"
            self._findings.append(Finding("fast-path-off", "note", message, why=why or "another rank saw a difference"))
        elif not batch_norms(self.strategy.model):
            message = "a row's loss depends on the other rows of its forward pass, so steps are split only for memory"
            fix = "nothing; the number of ranks changes the result a little"
            self._findings.append(Finding("batch-dependent-loss", "warning", message, fix, why or ""))

    def _reads_only_scored_tokens(self, run: Pass) -> bool:
        """Makes the skipped tokens NaN. A loss that is still finite has read none of them."""
        result = self._attempt(replace(run, backward=False, poison=True))
        skipped = isinstance(result, Measurement) and result.hidden is not None and result.hidden.isnan().any()
        passed = skipped and isinstance(result, Measurement) and result.loss.isfinite()
        return not self.strategy.all_reduce_max(not passed)[0]

    def _objection(self, name: str, reference: _Reference, fast: Measurement | Exception) -> str | None:
        """Returns why the path cannot be used, or None. It is a collective."""
        plain = reference.result
        distances = plain.distances(fast) if isinstance(plain, Measurement) and isinstance(fast, Measurement) else {}
        if self.strategy.all_reduce_max(any(distance > _NEGLIGIBLE[part] for part, distance in distances.items()))[0]:
            self._measure_noise(reference)
        if isinstance(plain, Exception):
            return f"the plain pass to compare with raised {describe_error(plain)}"
        if not plain.is_finite():
            return "the plain pass to compare with is not finite"
        if isinstance(fast, Exception):
            return f"the model raised {describe_error(fast)}"
        if plain.has_other_losses and name != "host_masks":
            return "the model adds a loss of its own, such as a router's"
        norms = batch_norms(self.strategy.model)
        if name == "length_sorted" and any(not each.affine or each.weight.requires_grad for each in norms):
            return "the model normalises over each batch"
        settings = self._job.config.model
        if (
            name == "labelled_logits"
            and self._is_half(reference.run)
            and (settings.target or settings.trust_remote_code)
        ):
            return "the model may have a custom loss, which half precision cannot tell from cross-entropy"
        for part, distance in distances.items():
            noise = max((reference.noise or {}).get(part, 0), self._rounding(reference.run))
            if not distance <= max(_NEGLIGIBLE[part], _NOISE_MARGIN * noise):
                return f"{_PARTS[part]} would differ by {distance:.2%}, where rounding explains {noise:.2%}"
        return None

    def _measure_noise(self, reference: _Reference) -> None:
        if reference.noise is None:
            noisy = self._attempt(replace(reference.run, noise=self._rounding(reference.run)))
            plain = reference.result
            comparable = isinstance(plain, Measurement) and isinstance(noisy, Measurement)
            reference.noise = plain.distances(noisy) if comparable else {}  # type: ignore[union-attr, arg-type]

    def _rounding(self, run: Pass) -> float:
        """Returns the largest relative error of one rounding in such a pass."""
        hardware = self.strategy.hardware
        if self._is_half(run):
            dtype = hardware.half_dtype or torch.bfloat16
        elif hardware.device.type != "cpu" and not self._job.task.head.reads_text:
            dtype = torch.float16  # cuDNN runs convolutions in TF32, which has as many digits.
        else:
            dtype = torch.float32
        return torch.finfo(dtype).eps / 2

    def _is_half(self, run: Pass) -> bool:
        return self._has_half_weights() or (run.autocast and self.strategy.hardware.half_dtype is not None)

    def _has_half_weights(self) -> bool:
        dtypes = {self.strategy.weight_dtype, *(each.dtype for each in self.strategy.model.parameters())}
        return bool(dtypes & {torch.float16, torch.bfloat16})


def _is_finite(result: Measurement | Exception) -> bool:
    return isinstance(result, Measurement) and result.is_finite()

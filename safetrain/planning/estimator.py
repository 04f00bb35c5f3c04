"""The peak memory of a run on given rows, under any settings that leave the task as it is."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safetrain.config.schema import Config
from safetrain.data.rows import Ints
from safetrain.models.calling import bare
from safetrain.models.hub import HfModel
from safetrain.models.probing.copying import with_stand_ins
from safetrain.models.randomness import random_state_kept
from safetrain.models.weights import enable_checkpointing
from safetrain.planning import meta_model
from safetrain.planning.footprint import Footprint, Traces, footprint
from safetrain.planning.shapes_only import Zeros
from safetrain.planning.tracing import OptimizerMemory, Timeline, as_on_cuda, trace_optimizer, trace_pass
from safetrain.strategies.hardware import Hardware
from safetrain.strategies.storage import compute_dtypes
from safetrain.strategies.zero_config import strategy_options
from safetrain.tasks.core.batch import FIRST_PASS, Batch
from safetrain.training.evaluation import rows_to_score
from safetrain.training.fast_paths import paths
from safetrain.training.fast_paths.paths import FastPaths
from safetrain.training.job import Job
from safetrain.training.optimizer import OptimizerFactory
from safetrain.training.plan import Costs, assign_micro_batches

# Scoring deals the rows longest first, so its largest batch is among these.
_LONGEST_SCORED = 4096
# A pass of this share of the largest one's tokens is not traced by itself.
_NEARLY_AS_LARGE = 0.95


@dataclass(frozen=True)
class _Pass:
    """The rows of a forward pass, which may follow another of its step. With `cut`, each is as long as that."""

    split: str
    rows: tuple[int, ...]
    cut: int | None = None
    follows: bool = False


class Estimator:
    """`job` supplies the task and its rows. `hardware` need not be that of this machine."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self.job = job
        self.hardware = hardware
        self.trains = job.task.purpose == "train"
        self._zeros = Zeros()
        self._shortens = True
        self._built: dict[Any, HfModel] = {}
        self._models: dict[Any, HfModel] = {}
        self._timelines: dict[Any, Timeline] = {}
        self._optimizers: dict[Any, OptimizerMemory] = {}
        self._candidates: FastPaths | None = None

    def model(self, config: Config) -> HfModel:
        """On the meta device, and shortened."""
        adapter = config.adapter.name
        if adapter not in self._built:
            self._built[adapter] = meta_model.build(self.job.task, config)
        key = (adapter, config.model.quantize, self._shortens)
        if key not in self._models:
            model = meta_model.shortened(self._built[adapter]) if self._shortens else self._built[adapter]
            self._models[key] = meta_model.quantized(model, config.model.quantize)
        return self._models[key]

    def parameters(self, config: Config) -> tuple[int, int]:
        """Returns the number of all parameters, and of the trained ones."""
        return meta_model.count_parameters(self.model(config.updated({"model.quantize": "none"})))

    def footprint(self, config: Config, cut: int | None = None) -> Footprint:
        """With `cut`, as if the rows had been cut to that many tokens."""
        try:
            with random_state_kept(gpus=False), warnings.catch_warnings(action="ignore"):
                return self._footprint(config, cut)
        except Exception:  # A model may look its layers up by their number, and raise anything.
            if not self._shortens:
                raise
        self._shortens = False
        return self.footprint(config, cut)

    def _footprint(self, config: Config, cut: int | None) -> Footprint:
        scored = [split for split in self.job.splits if split != "train" and cut is None]
        largest = max((self._largest_passes(split, config, cut)[0] for split in scored), key=self._tokens, default=None)
        scoring = self._timeline(config, largest) if largest else None
        every = [Traces(scoring=scoring)]
        if self.trains:
            every = [
                Traces(
                    self._timeline(config, replace(run, follows=False)), scoring, self._optimizer(config), run.follows
                )
                for run in self._largest_passes("train", config, cut)
            ]
        options = strategy_options(config, self.trains)
        footprints = (footprint(self.model(config), traces, self.hardware, options) for traces in every)
        return max(footprints, key=lambda each: each.device_bytes)

    def longest_row(self) -> int:
        return max(int(lengths.sum(axis=1).max()) for lengths in self.job.lengths.values())

    def largest_pass(self, config: Config) -> int:
        """Returns the tokens of the largest forward pass of training, or else of scoring."""
        return self._tokens(self._largest_passes(next(iter(self.job.splits)), config, None)[0])

    def _tokens(self, run: _Pass) -> int:
        return Costs(1).tokens(self.job.lengths[run.split][list(run.rows)])

    def _largest_passes(self, split: str, config: Config, cut: int | None) -> list[_Pass]:
        """The largest, and in training also the largest that follows another and so meets its gradients."""
        job = self.job
        fast = self._fast_paths(config)
        is_sorted = fast.length_sorted if self.trains else config.train.fast_paths
        call_cost = self.hardware.call_cost if is_sorted else math.inf
        costs = Costs(int(config.train.micro_batch_tokens), call_cost, fast.padding_free and split == "train")
        lengths = job.lengths[split]
        if split == "train":
            indices = job.plan.rows(job.largest_step)
        else:
            indices = rows_to_score(job, split)
            indices = indices[np.argsort(-lengths[indices].sum(axis=1), kind="stable")[:_LONGEST_SCORED]]
        lengths = np.minimum(lengths[indices], cut) if cut else lengths[indices]
        shapes = job.shapes[split][indices]
        dealt = assign_micro_batches(np.arange(len(indices)), lengths, self.hardware.world.size, costs, False, shapes)

        def tokens(part: Ints) -> int:
            return costs.tokens(lengths[part])

        largest = max((part for own in dealt for part in own), key=tokens)
        later = max((part for own in dealt for part in own[1:] if split == "train"), key=tokens, default=None)
        first = _Pass(split, tuple(indices[largest].tolist()), cut)
        if later is None:
            return [first]
        if tokens(later) >= _NEARLY_AS_LARGE * tokens(largest):
            return [replace(first, follows=True)]
        return [first, _Pass(split, tuple(indices[later].tolist()), cut, follows=True)]

    def _fast_paths(self, config: Config) -> FastPaths:
        if self._candidates is None:
            self._candidates = self._install(self._runnable(config), config)
        return self._candidates

    def _install(self, model: HfModel, config: Config) -> FastPaths:
        """Returns the fast paths that a run would verify, less those that are certain to fail there."""
        task = self.job.task
        found = paths.install(model, task, config.updated({"device": "cpu", "train.compile": False}))
        found = found.without_chance_savings(task)
        if getattr(task.spec.config, "output_router_logits", False):
            return FastPaths()
        return replace(found, padding_free=False, sparse_last_layer=False) if config.train.compile else found

    def _runnable(self, config: Config, trained_in_fp32: bool = False) -> HfModel:
        model = self.model(config)
        dtypes = compute_dtypes(model, self.hardware, strategy_options(config, self.trains))

        def stand_in(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, nn.Parameter):
                return self._zeros.like(tensor) if tensor.is_meta else tensor.clone()
            dtype = torch.float32 if trained_in_fp32 and tensor.requires_grad else dtypes[tensor]
            return nn.Parameter(self._zeros.like(tensor, dtype), tensor.requires_grad)

        return with_stand_ins(model, stand_in)

    def _optimizer(self, config: Config) -> OptimizerMemory:
        key = (config.adapter.name, self._shortens)
        if key not in self._optimizers:
            train = config.train.model_copy(update={"lr_scale": {}})
            factory = OptimizerFactory.of(config.optimizer, train)
            self._optimizers[key] = trace_optimizer(self._runnable(config, True), factory, self._zeros)
        return self._optimizers[key]

    def _timeline(self, config: Config, run: _Pass) -> Timeline:
        checkpoints = config.train.gradient_checkpointing and run.split == "train"
        key = (config.adapter.name, config.model.quantize, config.strategy.name, checkpoints, run, self._shortens)
        if key not in self._timelines:
            try:
                self._timelines[key] = self._trace(config, run, with_fast_paths=True)
            except Exception:  # A run switches off the paths under which its model raises.
                self._timelines[key] = self._trace(config, run, with_fast_paths=False)
        return self._timelines[key]

    def _trace(self, config: Config, run: _Pass, with_fast_paths: bool) -> Timeline:
        task = self.job.task
        trains = run.split == "train"
        model = self._runnable(config).train(trains)
        if trains and config.train.gradient_checkpointing:
            enable_checkpointing(model)
        fast = self._install(model, config) if with_fast_paths else FastPaths()
        fast = replace(fast, sparse_last_layer=fast.sparse_last_layer and trains)
        half = self.hardware.half_dtype
        is_zero = config.strategy.name.startswith("zero")
        batch = self._batch(run).cast(half if is_zero else None)
        has_varlen = fast.padding_free and half is not None and not config.train.deterministic

        def compute_loss() -> Tensor:
            with torch.set_grad_enabled(trains), torch.autocast("cpu", half, enabled=half is not None and not is_zero):
                return self._loss(model, fast, batch, trains)

        vocabulary = bare(model).get_output_embeddings() if task.head.is_lm_head else None
        with as_on_cuda(has_varlen) if self.hardware.device.type == "cuda" else nullcontext():
            return trace_pass(model, compute_loss, self._zeros, getattr(vocabulary, "out_features", None))

    def _loss(self, model: HfModel, fast: FastPaths, batch: Batch, trains: bool) -> Tensor:
        task = self.job.task
        if task.has_first_pass and trains:
            with torch.no_grad():
                first = task.for_first_pass(batch)
                outputs = task.run_first_pass(fast.bind(task, model, first, self.hardware.call_cost), first)
            coupled = task.couple_step(outputs.float(), batch.row_values).detach()
            batch = replace(batch, inputs={**batch.inputs, FIRST_PASS: coupled})
        bound = fast.bind(task, model, batch, self.hardware.call_cost)
        if not task.labelled:
            bound(**task.model_inputs(batch))
            return torch.zeros(())
        return torch.stack(list(task.loss_terms(bound, batch).values())).sum()

    def _batch(self, run: _Pass) -> Batch:
        task = self.job.task
        rows = self.job.splits[run.split]
        indices = np.array(run.rows)
        if run.cut is None:
            return task.collate(rows, indices, (0, 0))
        examples = [task.example(rows, index, (0, 0)) for index in run.rows]
        shorten = partial(_last_tokens, run.cut)
        return task.batch_of(*task.pad([{k: shorten(v) for k, v in each.items()} for each in examples]), rows, indices)


def _last_tokens(count: int, values: Ints) -> Ints:
    return values[-count:] if np.ndim(values) else values

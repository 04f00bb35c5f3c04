"""Building the real model, and confirming that the checkpoint filled it."""

import copy
import random
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
import xxhash
from torch import nn

from safetrain.config.schema import Config
from safetrain.findings import Finding, SafetrainError, usage_error
from safetrain.findings.text import counted, listed
from safetrain.models.adapters import adapt, apply_saved_adapter, continues_adapter
from safetrain.models.base_identity import base_changed, changes, config_fields, weight_hashes
from safetrain.models.class_head import ClassMatch, class_weights, start_again
from safetrain.models.constructor_values import restore_constructor_values
from safetrain.models.dropout import switch_dropout_off
from safetrain.models.hub import HfModel, adapter_base, fetching, hub_arguments, location
from safetrain.models.mapped import is_mapped, make_writable
from safetrain.models.parameter_patterns import matching
from safetrain.models.spec import Head, ModelSpec
from safetrain.models.special_tokens import as_ids

_WEIGHTS_SAMPLED = 4096
_WEIGHTS_ARE_SAFE = "it is loaded again for the export; a checkpoint keeps what has been trained"
# A new head moves about this far in a usual run.
WITHIN_REACH = 100


@dataclass(frozen=True)
class LoadedModel:
    """`new_weights` names the parameters that the checkpoint did not fill, and `fingerprint` stands for the rest.

    The model's weights are mapped from files, in their checkpoint's dtype, and must not be written to.
    """

    model: HfModel
    architecture: str
    new_weights: list[str]
    fingerprint: str
    findings: list[Finding]


def build_model(spec: ModelSpec, head: Head, config: Config) -> LoadedModel:
    """The same seed gives the same weights, on every rank and on every call."""
    merges = not continues_adapter(spec, config.adapter)
    match = ClassMatch.of(spec, head)
    saved_head = _saved_head(spec, head, match) if match and match.keeps_rows else {}
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # transformers' set_seed would import peft.
        seed(config.train.seed % 2**32)
    needs_identity = config.adapter.name != "none" or config.train.freezes or adapter_base(spec.settings)
    model, unfilled = instantiate(spec, head, merges, bool(needs_identity))
    # from_pretrained makes every weight trainable. Marian's sinusoids would then be trained, and left out of the save.
    for name, parameter in model.named_parameters():
        if name in spec.fixed:
            parameter.requires_grad_(False)
    new = [name for name, parameter in model.named_parameters() if name in unfilled and parameter.requires_grad]
    findings = _check_backbone(model, {name: unfilled[name] for name in new}, spec)
    findings += _check_base(spec)
    architecture = type(model).__name__
    fingerprint = _fingerprint(model, spec, new)
    if spec.fingerprint not in (None, fingerprint):
        raise SafetrainError.of(base_changed(spec.settings.name, "this command first loaded it", _WEIGHTS_ARE_SAFE))
    spec.fingerprint = fingerprint
    if match and not match.keeps_rows:
        # A head of the same width has been loaded, and stands for other classes.
        stale = [name for name in class_weights(spec, head) if name not in new]
        start_again(model, stale)
        new += stale
    findings += _start_at_prior(model, new, spec)
    if match:
        match.fill(model, saved_head)
        new = [name for name in new if name not in saved_head]
        findings += match.finding()
    if model.can_generate():
        findings += _align_generation(model, spec)
    model, more = set_up_training(model, new, spec, head, config)
    spec.scratch.hold(model.parameters())
    return LoadedModel(model, architecture, new, fingerprint, findings + more)


def set_up_training(
    model: HfModel, new: list[str], spec: ModelSpec, head: Head, config: Config
) -> tuple[HfModel, list[Finding]]:
    """Adds gradient checkpointing and the adapter, and freezes what is not trained."""
    if config.train.gradient_checkpointing:
        enable_checkpointing(model)
    if not spec.has_dropout:
        switch_dropout_off(model)
    tower = _vision_tower(model) if config.train.freeze_vision else None
    created = {model.get_parameter(name): name for name in new}
    model = adapt(model, new, spec, head, config.adapter, tower)
    findings = _freeze(model, config.train.freeze, created)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        cause, fix = ("train.freeze", "freeze less") if config.train.freeze else ("the adapter", "adapter=none")
        findings.append(Finding("nothing-to-train", "error", f"{cause} leaves no parameter to train", fix))
    return model, findings


def _vision_tower(model: HfModel) -> nn.Module:
    tower: nn.Module = model.get_encoder(modality="image")
    if tower is model:
        raise usage_error(f"{type(model).__name__} has no vision tower", "remove train.freeze_vision")
    return tower


def enable_checkpointing(model: HfModel) -> None:
    if not model.supports_gradient_checkpointing:
        message = f"{type(model).__name__} has no gradient checkpointing"
        raise usage_error(message, "remove train.gradient_checkpointing, and lower train.micro_batch_tokens")
    # The reentrant kind fires DDP's hooks twice and drops the gradients behind frozen layers.
    model.activation_checkpointing_enable({"use_reentrant": False})


def _saved_head(spec: ModelSpec, head: Head, match: ClassMatch) -> dict[str, torch.Tensor]:
    """Only the model's own loader knows under which names, and in which files, its checkpoint keeps them."""
    config = copy.deepcopy(spec.config)
    config.id2label = dict(enumerate(match.saved))
    config.problem_type = None
    model, unfilled = instantiate(replace(spec, config=config), head, merges=False)
    names = [name for name in class_weights(spec, head) if name not in unfilled]
    return {name: model.get_parameter(name).detach().to(torch.float32, copy=True) for name in names}


def identity_of(spec: ModelSpec) -> dict[str, Any]:
    return {"config": config_fields(spec.base_config), "weights": spec.base_weights or {}}


def _check_base(spec: ModelSpec) -> list[Finding]:
    """An adapter's export records the model that it was trained on."""
    base = adapter_base(spec.settings)
    changed = changes(spec.preprocessing_config.get("base", {}), identity_of(spec)) if base else []
    return [base_changed(base[0], "the adapter was trained", "; ".join(changed))] if base and changed else []


def _freeze(model: HfModel, patterns: list[str], created: Mapping[nn.Parameter, str]) -> list[Finding]:
    """`created` are the weights that the checkpoint did not fill."""
    frozen = matching(model, patterns, "train.freeze")
    for parameter in frozen:
        parameter.requires_grad_(False)
    random = [name for parameter, name in created.items() if parameter in frozen]
    message = f"train.freeze leaves {counted(len(random), 'new weight')} at random values: {listed(random, 3)}"
    return [Finding("untrained-new-weights", "error", message, "narrow the patterns")] if random else []


def instantiate(
    spec: ModelSpec, head: Head, merges: bool = True, hashes_base: bool = False
) -> tuple[HfModel, dict[str, str]]:
    """The model, and for each weight that was not loaded the reason.

    Of a saved adapter, the layers that it holds whole are loaded, and its updates are added in if it `merges`.
    """
    settings = spec.settings
    config = copy.deepcopy(spec.config)
    base = adapter_base(spec.settings)
    auto_class = spec.custom_class or getattr(transformers, head.auto_class)
    arguments: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": settings.attention}
    with fetching(settings.name, "model"):
        if not settings.pretrained:
            with spec.scratch.initialising():
                return spec.construct(head, config, **arguments), {}
        text = config.get_text_config()
        pad = getattr(text, "pad_token_id", None)
        if spec.resized_from:
            text.vocab_size = spec.resized_from
            text.pad_token_id = pad if pad is None or pad < spec.resized_from else None
        # A checkpoint that is quantised already has a loader that computes with what it reads.
        with nullcontext() if getattr(config, "quantization_config", None) else spec.scratch.loading():
            model, loading = auto_class.from_pretrained(
                base[0] if base else location(settings.name),
                config=config,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                # Otherwise the first train() on a GPU downloads kernels, and fails on a node with no network.
                use_kernels=False,
                **arguments,
                **settings.args,
                **(hub_arguments(settings) | ({"revision": base[1]} if base else {})),
            )
        unfilled = dict.fromkeys(loading["missing_keys"], "is not in the checkpoint")
        for name, saved, wanted in loading["mismatched_keys"]:
            unfilled[name] = f"has the shape {tuple(saved)} in the checkpoint and {tuple(wanted)} in this model"
        make_writable(buffer for buffer in model.buffers() if is_mapped(buffer))
        if hashes_base and spec.base_weights is None:
            spec.base_weights = weight_hashes(model, {*unfilled, *spec.fixed})
        if spec.custom_class or settings.trust_remote_code:
            construct = partial(model.__class__, copy.deepcopy(model.config), **settings.args)
            restore_constructor_values(model, unfilled, construct)
        if base:
            frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
            model, filled = apply_saved_adapter(model, spec, merges)
            for name, parameter in model.named_parameters():  # peft has frozen them all.
                parameter.requires_grad_(parameter.is_floating_point() and name not in frozen)
            unfilled = {name: why for name, why in unfilled.items() if name not in filled}
    if spec.resized_from:
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        make_writable(parameter for table in tables if table is not None for parameter in table.parameters())
        model.resize_token_embeddings(spec.vocab_size)
        model.config.get_text_config().pad_token_id = pad
    return model, unfilled


def _start_at_prior(model: HfModel, new: list[str], spec: ModelSpec) -> list[Finding]:
    """Otherwise the first steps push the whole backbone towards one constant answer, and it may never recover."""
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    name, last = layers[-1] if layers else ("", None)
    if not spec.prior or last is None or last.out_features != len(spec.prior):
        return []
    if spec.settings.pretrained and f"{name}.weight" not in new:
        return []
    if last.bias is not None:
        last.bias.data.copy_(torch.tensor(spec.prior))
    elif abs(spec.prior[0]) > WITHIN_REACH:
        message = f"the labels lie around {spec.prior[0]:g}, and this model's head has no bias and starts near 0"
        return [Finding("suspicious-labels", "warning", message, "subtract their mean")]
    return []


def _fingerprint(model: HfModel, spec: ModelSpec, new: list[str]) -> str:
    """Weights that were computed here may differ in their last bits between processors, and are left out."""
    digest = xxhash.xxh3_64()
    for name, parameter in model.named_parameters():
        resized = spec.resized_from and parameter.shape[:1] == (spec.vocab_size,)
        if spec.settings.pretrained and name not in spec.fixed and name not in new:
            flat = parameter.detach()[: spec.resized_from].flatten() if resized else parameter.detach().flatten()
            digest.update(flat[:: max(len(flat) // _WEIGHTS_SAMPLED, 1)].float().contiguous().numpy().tobytes())
    return digest.hexdigest()[:12]


def backbone_weights(model: HfModel) -> set[int]:
    """By id(). Heads and poolers are expected to be new to a checkpoint. Tables and stacks of layers are not."""
    parts = [module for module in model.base_model.modules() if isinstance(module, nn.Embedding | nn.ModuleList)]
    return {id(parameter) for module in parts for parameter in module.parameters()}


def _check_backbone(model: HfModel, unfilled: dict[str, str], spec: ModelSpec) -> list[Finding]:
    core = backbone_weights(model)
    random = [name for name in unfilled if id(model.get_parameter(name)) in core]
    if not random:
        return []
    changed = listed(f"model.config.{key}" for key in spec.settings.config)
    advice = f"remove the setting that changes the model's shape ({changed})" if changed else "check the checkpoint"
    return [
        Finding(
            "weights-not-loaded",
            "error",
            f"{counted(len(random), 'weight')} of the backbone would be random",
            fix=f"model.pretrained=false to train from scratch, or {advice}",
            why=f"{random[0]} {unfilled[random[0]]}",
        )
    ]


def _align_generation(model: HfModel, spec: ModelSpec) -> list[Finding]:
    """Generation must pad, start and stop as training did."""
    generation = model.generation_config
    vars(generation).update(spec.generation_settings)
    changed = []
    for key in ("pad_token_id", "decoder_start_token_id", "eos_token_id"):
        trained = getattr(model.config, key, None)
        stated = getattr(generation, key, None)
        if not set(as_ids(trained)) <= set(as_ids(stated)):
            setattr(generation, key, trained)
            changed += [f"{key} {trained} in place of {stated}"] if stated is not None else []
    if not set(spec.stop_ids) <= set(as_ids(generation.eos_token_id)):
        generation.eos_token_id = list(dict.fromkeys([*spec.stop_ids, *as_ids(generation.eos_token_id)]))
    forced = as_ids(getattr(generation, "forced_eos_token_id", None))
    if not set(forced) <= set(as_ids(generation.eos_token_id)):
        generation.forced_eos_token_id = generation.eos_token_id
    message = f"the generation config takes the ids that training uses: {', '.join(changed)}"
    return [Finding("special-token-mismatch", "note", message)] if changed else []

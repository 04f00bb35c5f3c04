"""The config that DeepSpeed gets. Batches, optimizer, schedule, clipping and precision have one source: ours."""

import json
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from safetrain.config.schema import Config
from safetrain.findings import Finding, usage_error
from safetrain.findings.commands import override
from safetrain.strategies.hardware import Hardware
from safetrain.strategies.options import StrategyOptions

Json = dict[str, Any]

_SMALLEST_BUFFER = 1 << 22
_LARGEST_BUFFER = 500_000_000
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "sgd": "sgd"}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# These would change the objective or the order of calls behind the loop's back.
_UNSUPPORTED = ("amp", "torch_autocast", "managed_gradient_accumulation", "gradient_predivide_factor")


def read_own(config: Config) -> Json:
    """The user's JSON without its "auto" values, which leave the choice to us."""
    path = config.strategy.deepspeed_config
    if path is None:
        return {}
    try:
        own = json.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise usage_error(f"strategy.deepspeed_config={path} cannot be read: {error}", "give a JSON file") from None
    if not isinstance(own, dict):
        raise usage_error(f"strategy.deepspeed_config={path} is not a JSON object", "give a DeepSpeed config")
    own = _without_auto(own)
    if "bfloat16" in own:
        own["bf16"] = own.pop("bfloat16")
    return own


def strategy_options(config: Config, trains: bool = True) -> StrategyOptions:
    strategy = config.strategy
    own = read_own(config)
    has_own_code = config.callbacks or config.model.target or config.model.trust_remote_code or "." in config.task
    sparse_lookups = trains and config.train.fast_paths and not has_own_code
    return StrategyOptions(
        strategy.name, strategy.offload, config.train.max_grad_norm, own, strategy.hybrid, trains, sparse_lookups
    )


def conflicts(config: Config, hardware: Hardware) -> list[Finding]:
    file = config.strategy.deepspeed_config
    return [
        Finding(
            "engine-config-conflict",
            "error",
            f"{file} sets {key} to {json.dumps(theirs)}" + (f", and this run has {ours}" if ours else ""),
            f'{setting}, or write "auto" in the file' if setting else "remove it from the file",
            "safetrain's settings are the only source for this, so that neither can win unnoticed",
        )
        for key, theirs, ours, setting in _differences(read_own(config), config, hardware)
    ]


def _differences(own: Json, config: Config, hardware: Hardware) -> Iterator[tuple[str, Any, str, str]]:
    """Each as the file's key, its value, our setting, and the setting that would agree with the file, if any would."""
    rows = own.get("train_batch_size")
    if rows is None and _BATCH_KEYS[1] in own:
        rows = own[_BATCH_KEYS[1]] * own.get(_BATCH_KEYS[2], 1) * hardware.world.size
    clipping = own.get("gradient_clipping")
    stage = own.get("zero_optimization", {}).get("stage")
    optimizer, schedule = (own.get(block, {}).get("type") for block in ("optimizer", "scheduler"))
    stated: list[tuple[str, Any, str, Any]] = [
        ("the rows of a step", rows, "train.batch_size", rows),
        ("gradient_clipping", clipping, "train.max_grad_norm", clipping),
        ("zero_optimization.stage", stage, "strategy.name", f"zero{stage}" if stage else None),
        ("optimizer.type", optimizer, "train.optimizer", _OPTIMIZERS.get(str(optimizer).lower())),
        ("scheduler.type", schedule, "train.schedule", _SCHEDULES.get(schedule)),
    ]
    for half in ("bf16", "fp16"):
        on = own.get(half, {}).get("enabled")
        if on or hardware.precision == half:
            stated.append((f"{half}.enabled", on, "train.precision", half if on else "fp32"))
    for key, theirs, name, wanted in stated:
        if theirs is not None and wanted != (ours := attrgetter(name)(config)):
            yield key, theirs, override(name, ours), "" if wanted is None else override(name, wanted)
    if optimizer is not None and "_target_" in config.optimizer:
        yield "optimizer.type", optimizer, override("optimizer._target_", config.optimizer["_target_"]), ""
    yield from _parameter_differences(own, config)
    yield from ((key, own[key], "", "") for key in _UNSUPPORTED if key in own and own[key] != {"enabled": False})


def _parameter_differences(own: Json, config: Config) -> Iterator[tuple[str, Any, str, str]]:
    train = config.train
    named = {"lr": "lr", "warmup_max_lr": "lr", "weight_decay": "weight_decay", "warmup_num_steps": "warmup"}
    fixed = {"betas": [0.9, 0.999], "eps": 1e-8, "warmup_min_lr": 0, "momentum": 0, "adam_w_mode": True}
    fixed |= config.optimizer
    for block in ("optimizer", "scheduler"):
        for key, theirs in own.get(block, {}).get("params", {}).items():
            if key in named and theirs != (ours := getattr(train, named[key])):
                name = f"train.{named[key]}"
                yield f"{block}.params.{key}", theirs, override(name, ours), override(name, theirs)
            elif key not in named and theirs != fixed.get(key):
                yield f"{block}.params.{key}", theirs, "", ""


def buffer_sizes(stage: int, layer: int) -> Json:
    """In elements, for a model whose layers have that many. DeepSpeed's own are up to a billion, whatever the model."""
    layer = min(max(layer, _SMALLEST_BUFFER), _LARGEST_BUFFER)
    if stage < 3:
        return {"reduce_bucket_size": layer, "allgather_bucket_size": layer}
    return {
        "reduce_bucket_size": layer // 2,
        "stage3_prefetch_bucket_size": layer // 2,
        "stage3_max_live_parameters": layer,
        "stage3_max_reuse_distance": layer,
        "sub_group_size": layer // 2,
    }


def engine_config(options: StrategyOptions, hardware: Hardware, layer: int = 0) -> Json:
    own = options.deepspeed
    stage = options.zero_stage
    zero = {**buffer_sizes(stage, layer), **own.get("zero_optimization", {}), "stage": stage}
    if options.offload:
        for key in ("offload_optimizer", "offload_param")[: 1 + (stage == 3)]:
            zero.setdefault(key, {"device": "cpu", "pin_memory": hardware.device.type == "cuda"})
    return {
        # An optimizer block would compile DeepSpeed's own; the engine gets a torch optimizer.
        **{key: value for key, value in own.items() if key not in ("optimizer", "scheduler", *_BATCH_KEYS)},
        # The step marks its own last micro-batch and weights its own loss, so DeepSpeed must not count or divide.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        # Left out, it is 1.0.
        "gradient_clipping": options.max_grad_norm,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {**own.get("bf16", {}), "enabled": hardware.precision == "bf16", "check_grad_overflow": True},
        "fp16": {**own.get("fp16", {}), "enabled": hardware.precision == "fp16"},
    }


def _without_auto(value: Json) -> Json:
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in value.items() if v != "auto"}

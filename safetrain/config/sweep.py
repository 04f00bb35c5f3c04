"""Hydra's multirun: its sweeper chooses the trials, and each comes out composed as a single run would be."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from safetrain.config.compose import ConfigFile, Tree, as_layer, complete, is_structural, primary
from safetrain.config.hydra_session import as_usage_errors, hydra_at
from safetrain.config.metrics import built_in_metric
from safetrain.config.overrides import rewrite

# safetrain writes its own record of each trial, and says what it is doing itself.
_QUIET = ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
_DEFAULT_FOLDER = "'outputs/sweep-${now:%Y%m%d-%H%M%S}'"


@dataclass(frozen=True)
class Trial:
    """`settings` raises SafetrainError if this trial's cannot be composed."""

    number: int
    overrides: list[str]
    settings: Callable[[], Tree]
    folder: Path
    sweep_folder: Path
    metric: str


def lower_is_better(metric: str) -> bool:
    return built_in_metric(metric).lower_is_better


def sweep(arguments: Sequence[str], file: ConfigFile, run_trial: Callable[[Trial], float]) -> None:
    """`run_trial` returns the objective, which a sweeper such as Optuna's uses to choose the next trial."""
    root, name, overrides = primary(file)
    overrides += [*_QUIET, *(argument for argument in arguments if is_structural(argument, file))]
    values = [rewrite(argument, sweeping=True) for argument in arguments if not is_structural(argument, file)]

    def task(stated: DictConfig) -> float:
        job = HydraConfig.get()
        layer = cast(Tree, OmegaConf.to_container(stated))
        folder = Path(job.sweep.dir) / str(job.sweep.subdir)
        typed = [each.lstrip("+") for each in job.overrides.task]
        trial = Trial(
            job.job.num, typed, lambda: complete([as_layer(layer)], file), folder, Path(job.sweep.dir), metric
        )
        return run_trial(trial)

    with as_usage_errors(), hydra_at(root) as engine:
        single = [each for each in overrides if each.startswith("hydra")]
        stated = hydra.compose(name, [*single, *_given(values, "eval.metric", "output_dir")], return_hydra_config=True)
        metric = str(OmegaConf.select(stated, "eval.metric", default="loss"))
        engine.multirun(
            name, task, [*_from_file(stated, values), *_defaults(stated, overrides, metric), *overrides, *values]
        )


def _given(overrides: list[str], *keys: str) -> list[str]:
    return [each for each in overrides if each.lstrip("+").partition("=")[0] in keys]


def _from_file(stated: DictConfig, values: list[str]) -> list[str]:
    """hydra.sweeper.params, spelt as a command line may spell them."""
    params: Any = OmegaConf.select(stated, "hydra.sweeper.params") or {}
    rewritten = [rewrite(f"{key}={value}", sweeping=True) for key, value in params.items()]
    return [each for each in rewritten if not _given(values, each.lstrip("+").partition("=")[0])]


def _defaults(stated: DictConfig, overrides: list[str], metric: str) -> list[str]:
    defaults = ["hydra.sweeper.params=null"] if OmegaConf.select(stated, "hydra.sweeper.params") else []
    raw = cast(Tree, OmegaConf.to_container(stated))
    if re.match(r"multirun/\$\{now:", raw["hydra"]["sweep"]["dir"]):
        own = raw.get("output_dir")
        defaults.append(f"hydra.sweep.dir={rewrite(f'output_dir={own}').partition('=')[2] if own else _DEFAULT_FOLDER}")
    if "direction" in raw["hydra"]["sweeper"] and not _given(overrides, "hydra.sweeper.direction"):
        defaults.append(f"hydra.sweeper.direction={'minimize' if lower_is_better(metric) else 'maximize'}")
    return defaults

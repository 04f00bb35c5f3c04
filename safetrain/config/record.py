"""A config as a run records it: its YAML, and the settings that identify its result."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from safetrain.config.keys import flattened, keys
from safetrain.config.schema import Config
from safetrain.config.sources import entries
from safetrain.findings.commands import literal
from safetrain.findings.text import shown_url

# These pick the weights to export. A run records them, and may go on with others.
SELECTION = ("eval.metric", "eval.keep_best")
DATA_FILES = (
    "path",
    "validation",
    "test",
    "target_file",
    "validation_target_file",
    "label_file",
    "validation_label_file",
)
# These change how long a run is, where it runs or what it reports, but not what a step computes.
# Data files count by their contents, so their paths are here too.
_INCIDENTAL: dict[str, Any] = {
    "data": {"cache_dir", "workers", "revision", *DATA_FILES},
    "checks": {"allow", "fail_on", "dry_run", "stall_seconds", "max_bad_fraction", "non_finite", "max_skipped_steps"},
    "train": {
        "epochs",
        "max_steps",
        "micro_batch_tokens",
        "gradient_checkpointing",
        "max_time",
        "fast_paths",
        "compile",
    },
    **dict.fromkeys(("eval", "generate", "predict", "strategy", "device", "nproc", "output_dir"), True),
    **dict.fromkeys(("checkpoint", "resume", "trackers", "callbacks", "export", "plan", "audit"), True),
}


def is_incidental(key: str) -> bool:
    section, _, name = key.partition(".")
    incidental = _INCIDENTAL.get(section, ())
    return incidental is True or name in incidental


def identity(config: Config) -> dict[str, Any]:
    """Defaults are left out, so that a release which adds a setting does not rename anybody's run folder."""
    settings = config.model_dump(exclude=_INCIDENTAL, exclude_defaults=True) | {"sources": _of_sources(config)}
    return {key: value for key, value in settings.items() if value}


def _of_sources(config: Config) -> list[dict[str, Any]]:
    """What the sources of a mixture set for themselves, and that is not incidental."""
    return [decisive_of_source(entry) for entry in entries(config.data)]


def decisive_of_source(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key != "name" and not is_incidental(f"data.{key}")}


def decisive(config: Config) -> dict[str, Any]:
    """By dotted key, the settings that a run must keep to be resumed. A model counts by its weights, not its place."""
    places = (
        "model.name",
        "model.tokenizer",
        "model.revision",
        "model.lr",
        "model.trust_remote_code",
        "model.attention",
    )

    def matters(key: str) -> bool:
        return key in SELECTION or not (is_incidental(key) or key in places)

    sources = {"data.path": _of_sources(config)} if entries(config.data) else {}
    return {key: value for key, value in flattened(config).items() if matters(key)} | sources


def changed_settings(config: Config) -> dict[str, Any]:
    """By dotted key, the settings that change what a step computes and are not at their defaults."""
    kept = {key: value for key, value in decisive(config).items() if key != "data.path"}
    return {key: value for key, value in kept.items() if value != keys()[key].default}


def compared_settings(config: Config) -> dict[str, Any]:
    """By dotted key, the settings that can change a score. URLs lose their passwords."""
    every = flattened(config)
    names = ("model.name", "model.revision", "data.path", "train.epochs", "train.max_steps", "eval.patience")
    own = {key: value for key, value in every.items() if key in names or key.startswith(("generate.", "eval.answer"))}
    own["data.path"] = [entry["path"] for entry in entries(config.data)] or [config.data.path]
    own["data.path"] = " ".join(map(shown_url, own["data.path"]))
    return decisive(config) | own


def to_yaml(config: Config) -> str:
    """YAML that composes to the same config."""
    return OmegaConf.to_yaml(_escaped(config.model_dump()))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return literal(value) if isinstance(value, str) else value


def recorded(config: Config) -> dict[str, Any]:
    """Returns the config.yaml of the run that this command would go on with, or nothing if there is none."""
    if config.resume == "never":
        return {}
    if config.resume in ("auto", "must"):
        folders = [Path(config.output_dir).expanduser()] if config.output_dir else []
    else:
        named = Path(config.resume).expanduser().resolve()
        folders = [named, *named.parents[:2]]
    for folder in folders:
        with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
            if any((folder / name).exists() for name in ("checkpoints", "model")):
                return dict(yaml.safe_load((folder / "config.yaml").read_bytes()))
    return {}

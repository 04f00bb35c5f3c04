"""Which weights of a model that somebody else loaded came from a checkpoint. Only local files are read."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import cached_file

from safetrain.models.hub import HfModel


def saved_config(model: HfModel) -> dict[str, Any]:
    """The config as the checkpoint has it: loading overwrites its type, and resizing its vocabulary's size."""
    path = _local_file(model, "config.json")
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path else {}


def saved_names(model: HfModel) -> list[str]:
    index = _local_file(model, "model.safetensors.index.json")
    if index:
        return list(json.loads(index.read_text(encoding="utf-8"))["weight_map"])
    path = _local_file(model, "model.safetensors")
    if path:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    return []


def _local_file(model: HfModel, name: str) -> Path | None:
    try:
        path = cached_file(model.name_or_path, name, local_files_only=True) if model.name_or_path else None
    except (OSError, ValueError):
        return None
    return Path(path) if path else None

"""Training on from an export: its task, columns, prefix and lengths hold unless the user sets others."""

from collections.abc import Mapping
from typing import Any

from safetrain.config.keys import keys
from safetrain.config.schema import Config
from safetrain.data.columns import is_tokenised
from safetrain.data.numbers import is_number
from safetrain.data.source import Source
from safetrain.findings import Finding, SafetrainError
from safetrain.findings.commands import override
from safetrain.models.spec import ModelSpec
from safetrain.tasks.core.choose import TASKS, task_name, task_settings

_INPUTS = ("text", "text_pair", "media")
_OUTPUTS = ("label", "target", "chosen", "rejected", "negative")
_LANGUAGES = ("source_lang", "target_lang")
# `data.system` is not among them, because the export's chat template holds it.
_ENCODING = (
    *("prefix", "separator", "train_on", "max_length", "max_target_length", "max_seconds", "overlong", "stride"),
    *("unlabelled", "label_separator", "label_pattern", "mask_token_id", "mask_probability", *_LANGUAGES),
    "lower_case",
)

Record = Mapping[str, Any]


def inherited_settings(config: Config, spec: ModelSpec, source: Source) -> dict[str, Any]:
    """Returns settings by dotted key, and none if the model is now trained for another task."""
    record = spec.preprocessing_config
    task = record.get("task")
    if task not in TASKS or not config.model.pretrained or not task_settings(config) <= TASKS[task].own_settings:
        return {}
    is_raw = not is_tokenised(source) and not record.get("tokenised")
    columns = _columns(config, record, source) if is_raw else {}
    if not _has_same_task(config, spec, source, columns):
        return {}
    chosen = columns | _encoding(config, record, source) | _class_names(record, source, columns) if is_raw else {}
    given = config.data.model_dump(exclude_defaults=True)
    settings = {f"data.{key}": value for key, value in chosen.items() if key not in given}
    return ({"task": task} if config.task == "auto" else {}) | settings


def inheritance_note(settings: Mapping[str, Any]) -> list[Finding]:
    if not settings:
        return []
    typed = " ".join(override(key, value) for key, value in settings.items())
    message = f"these settings are taken over from the model's own training: {typed}"
    return [Finding("settings-inherited", "note", message, "nothing, or set any of them yourself")]


def _names(columns: str | list[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else columns or []


def _columns(config: Config, record: Record, source: Source) -> dict[str, Any]:
    """A position may mean another column in another file. The inputs are taken all together or not at all."""
    given = {key: getattr(config.data, key) for key in (*_INPUTS, *_OUTPUTS) if getattr(config.data, key)}
    found: dict[str, Any] = {}
    for group in (_INPUTS, _OUTPUTS):
        recorded = {key: record[key] for key in group if record.get(key)}
        names = {name for columns in recorded.values() for name in _names(columns)}
        is_present = all(name in source.columns and not name.isdecimal() for name in names)
        overruled = any(
            columns != recorded.get(key) if key in group else names & set(_names(columns))
            for key, columns in given.items()
        )
        if is_present and not overruled:
            found |= recorded
    return found


def _has_same_task(config: Config, spec: ModelSpec, source: Source, columns: Mapping[str, Any]) -> bool:
    """Labels like the old ones settle it. Without those the rows must suggest the task by themselves."""
    record = spec.preprocessing_config
    if config.task != "auto":
        return bool(config.task == record["task"])
    labels = _labels(source, columns)
    is_measured = record["task"] == "regression" and labels and all(map(is_number, labels))
    if is_measured or labels & set(record.get("labels") or ()):
        return True
    outputs = {f"data.{key}": columns[key] for key in _OUTPUTS if key in columns}
    try:
        return bool(task_name(config.updated(outputs), spec, source) == record["task"])
    except SafetrainError:
        return bool(columns) and columns.keys() == {key for key in (*_INPUTS, *_OUTPUTS) if record.get(key)}


def _labels(source: Source, columns: Mapping[str, Any]) -> set[str]:
    return {str(cell).strip() for name in _names(columns.get("label")) for cell in source.sample(name)}


def _encoding(config: Config, record: Record, source: Source) -> dict[str, Any]:
    data = config.data
    found = {key: record[key] for key in _ENCODING if record.get(key) not in (None, keys()[f"data.{key}"].default)}
    if source.is_plain_text and record.get("block_size"):
        found["block_size"] = record["block_size"]
    if data.max_length != "auto" or data.block_size != "auto":
        found = {key: value for key, value in found.items() if key not in ("max_length", "block_size", "stride")}
    if any(getattr(data, key) not in (None, record.get(key)) for key in _LANGUAGES):
        found.pop("prefix", None)  # It may name the old languages.
    return found


def _class_names(record: Record, source: Source, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Rows may hold the ids of classes that `data.labels` gave their names. Ids that end sooner are other classes."""
    names = record.get("labels") or []
    labels = _labels(source, columns)
    ids = [str(number) for number in range(len(names))]
    are_ids = ids and ids[-1] in labels and labels <= set(ids) and not labels & set(names)
    return {"labels": names} if are_ids and not source.class_names and isinstance(columns["label"], str) else {}

"""The model card."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from safetrain import __version__
from safetrain.commands.reporting.usage import usage_code
from safetrain.config.overrides import exists
from safetrain.config.schema import TASK_SECTIONS
from safetrain.findings import Report
from safetrain.findings.text import format_interval, format_score, printable
from safetrain.models.serving import WHOLE_MODEL_HINT
from safetrain.training.job import Job

_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "peft")


def model_card(job: Job, report: Report, facts: Mapping[str, Any]) -> str:
    """A card is often published, so it names files and not their folders, and quotes no row."""
    config = job.config
    on_hub = not exists(config.model.name)
    is_adapter = config.adapter.is_saved_apart
    base = config.model.name if on_hub else Path(config.model.name).resolve().name
    front = {"library_name": "peft" if is_adapter else "transformers", "tags": ["safetrain", job.task.name]}
    front |= {"base_model": base} if on_hub and config.model.pretrained else {}
    origin = {"name": base, "revision": config.model.revision, "pretrained": config.model.pretrained}
    data = {
        split: {
            "file": Path(rows.source.file).name,
            **report.splits[split],
            "fingerprint": facts["data"].get(f"the {split} data", "held out of train"),
        }
        for split, rows in job.splits.items()
    }
    others = tuple(f"{section}." for section in TASK_SECTIONS if section != job.task.name)
    used = {key: value for key, value in facts["settings"].items() if not key.startswith(others)}
    settings = {key: _without_folders(value) for key, value in used.items() if value not in (None, {}, [])}
    hint = f"\n\n{WHOLE_MODEL_HINT[0].upper()}{WHOLE_MODEL_HINT[1:]}." if is_adapter else ""
    code = _fenced(usage_code(job.task, config), "python")
    where = "Run this in the model's folder, or set `path` to that folder or to its hub id."
    sections = {"How to use it": f"{where}\n\n{code}{hint}"}
    sections |= {
        "Base model": _block(origin | {"weights": facts["model"]["the model's weights"]}),
        "Scores": _scores(report),
        "Data": _block(data),
        "Settings": _block({"steps": report.steps, **settings}),
        "Versions": _block({"safetrain": __version__, **{name: version(name) for name in _LIBRARIES}}),
    }
    title = f"# {'An adapter' if is_adapter else 'A model'} for {job.task.name.replace('_', ' ')}"
    return (
        "\n\n".join(
            [f"---\n{yaml.safe_dump(front)}---", title, *(f"## {name}\n\n{text}" for name, text in sections.items())]
        )
        + "\n"
    )


def _scores(report: Report) -> str:
    lines = []
    for split, metrics in report.metrics.items():
        for name, value in metrics.items():
            interval = format_interval(report.intervals.get(split, {}).get(name, ()))
            others = report.baselines.get(split, {}).items()
            baselines = ", ".join(f"{rule} {format_score(own[name])}" for rule, own in others if name in own)
            lines.append(f"| {split} | {name} | {format_score(value)} | {interval} | {baselines} |")
    heading = ["| Split | Metric | Value | 95% interval | Baselines |", "|---|---|---|---|---|"]
    return "\n".join([*heading, *lines]) if lines else "No split was scored."


def _without_folders(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and "/" in value.strip("/") and exists(value) else value


def _block(content: Mapping[str, Any]) -> str:
    return _fenced(yaml.safe_dump(dict(content), allow_unicode=True, sort_keys=False), "yaml")


def _fenced(code: str, language: str) -> str:
    """In a fence that nothing inside it can close, users' text stays text."""
    text = "\n".join(map(printable, code.splitlines()))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

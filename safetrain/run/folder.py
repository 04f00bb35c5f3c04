"""The run folder. One rank writes to it."""

import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from safetrain.config.overrides import exists
from safetrain.config.record import identity, to_yaml
from safetrain.config.schema import Config
from safetrain.data.cache import cache_key
from safetrain.data.locate import Location
from safetrain.findings import Finding, Report, usage_error
from safetrain.findings.text import listed

# How a later run knows that the files here are safetrain's to replace.
_SIGNATURE = "# The resolved config of a safetrain run.\n"
_FILES = ("config.yaml", "report.json", "metrics.jsonl", "skipped.jsonl", "model")


def run_folder_path(config: Config, locations: Mapping[str, Location], purpose: str) -> Path:
    if config.output_dir is not None:
        return Path(config.output_dir).expanduser()
    model, data = Path(config.model.name).resolve(), Path(config.data.path).resolve()
    digest = cache_key(identity(config), {split: location.digest for split, location in locations.items()})
    # Half of the world's files are called train, and every export is called model.
    names = [
        (model.parent if model.name == "model" else model).name,
        data.parent.name if data.stem.lower() == "train" else data.stem,
    ]
    names += [digest[:8]] if purpose == "train" else [purpose, digest[:8]]
    return Path("outputs") / "-".join(re.sub(r"[^\w.\-]+", "_", name)[:48] for name in names)


def check_writable(path: Path, key: str) -> None:
    existing = next(folder for folder in (path, *path.absolute().parents) if exists(str(folder)))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise usage_error(f"{existing} is not a folder that you can write to", f"choose another {key}")


def check_usable(path: Path) -> None:
    check_writable(path, "output_dir")
    present, config = [name for name in _FILES if (path / name).exists()], path / "config.yaml"
    if present and not (config.is_file() and config.read_bytes().startswith(_SIGNATURE.encode())):
        raise usage_error(f"{path} holds {listed(present)}, which safetrain did not write", "choose another output_dir")


class RunFolder:
    def __init__(self, path: Path, command: str) -> None:
        """Nothing is written until `claim`. A command that does not train leaves a training run's files alone."""
        holds_run = (path / "model").exists() or (path / "metrics.jsonl").exists()
        self.path = path / command.replace("prepare", "check") if holds_run and command != "train" else path
        self.claimed = False

    def claim(self, config: Config) -> list[Finding]:
        """Make the folder this run's. What an earlier run trained is moved aside, never deleted."""
        findings = [] if self.claimed else self._clear()
        self.claimed = True
        self.path.mkdir(parents=True, exist_ok=True)
        self._write("config.yaml", [_SIGNATURE, to_yaml(config)])
        return findings

    def _clear(self) -> list[Finding]:
        present = [self.path / name for name in _FILES if (self.path / name).exists()]
        if not (self.path / "model").exists():
            for file in present[1:]:
                file.unlink()
            return []
        earlier = next(folder for n in count(1) if not (folder := self.path / "earlier" / str(n)).exists())
        earlier.mkdir(parents=True)
        # config.yaml goes last: while it is here, the folder is known to be ours.
        for file in reversed(present):
            file.rename(earlier / file.name)
        return [Finding("earlier-run-kept", "note", f"the run that was in this folder is now in {earlier}")]

    def write_report(self, report: Report) -> None:
        self._write("report.json", [json.dumps(finite(report.to_dict()), indent=2), "\n"])

    def write_skipped(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._write("skipped.jsonl", (json.dumps(row) + "\n" for row in rows))

    def log(self, line: Mapping[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(finite(line)) + "\n")

    @contextmanager
    def staging(self, keep_as: str | None) -> Iterator[Path]:
        """A folder to fill, which then gets its name all at once, or is thrown away if it has none."""
        self.path.mkdir(parents=True, exist_ok=True)
        parent = Path(tempfile.mkdtemp(prefix=".staging-", dir=self.path))
        try:
            (staged := parent / "files").mkdir()
            yield staged
            if keep_as is not None:
                staged.rename(self.path / keep_as)
        finally:
            shutil.rmtree(parent, ignore_errors=True)

    def _write(self, name: str, parts: Iterable[str]) -> None:
        with replacing(self.path / name) as stream:
            stream.writelines(parts)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` only once it is whole."""
    staged = path.with_name(f".{path.name}.partial")
    try:
        with staged.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            yield stream
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def finite(value: Any) -> Any:
    """JSON has no NaN, and strict readers reject Python's spelling of it."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

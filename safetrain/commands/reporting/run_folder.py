"""The run folder. One rank writes to it."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from safetrain.commands.reporting.lock import FolderLock
from safetrain.config.overrides import exists
from safetrain.config.record import identity, to_yaml
from safetrain.config.schema import Config
from safetrain.data.cache import cache_key
from safetrain.data.locating.locate import Location
from safetrain.findings import Finding, Report, usage_error
from safetrain.findings.render.pages import read_log, report_page
from safetrain.findings.report import finite
from safetrain.findings.text import listed, shown_url
from safetrain.scores.stored import FILE as SCORES
from safetrain.training.checkpoint import durable
from safetrain.training.checkpoint.store import checkpoints_in, step_of

# How a later run knows that the files here are safetrain's to replace.
_SIGNATURE = "# The resolved config of a safetrain run.\n"
FINISHED = "finished.json"
_FILES = (
    "config.yaml",
    "report.json",
    "report.html",
    "metrics.jsonl",
    "skipped.jsonl",
    SCORES,
    "model",
    "checkpoints",
    FINISHED,
)


def run_folder_path(config: Config, locations: Mapping[str, Location], purpose: str) -> Path:
    if config.output_dir is not None:
        return Path(config.output_dir).expanduser()
    model = Path(config.model.name).resolve()
    data = Path(shown_url(config.data.first_path)).resolve()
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
    present = [name for name in _FILES if (path / name).exists()]
    config = path / "config.yaml"
    if present and not (config.is_file() and config.read_bytes().startswith(_SIGNATURE.encode())):
        raise usage_error(f"{path} holds {listed(present)}, which safetrain did not write", "choose another output_dir")


class RunFolder:
    def __init__(self, path: Path, command: str) -> None:
        """A command that does not train leaves a training run's files alone."""
        self.path = path
        self.claimed = False
        self._lock: FolderLock | None = None
        self._config: Config | None = None
        # It stays open, so that its lines can be read again if it is deleted.
        self._log: TextIO | None = None
        if command != "train" and (self.holds_run or (path / "metrics.jsonl").exists() or FolderLock.is_held(path)):
            self.path = path / command.replace("prepare", "check")

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def holds_run(self) -> bool:
        """Whether it has trained weights."""
        return (self.path / "model").exists() or bool(checkpoints_in(self.checkpoints))

    def lock(self) -> None:
        self._lock = FolderLock(self.path)
        for parent in (self.path, self.checkpoints):
            durable.clear_staging(parent)

    def restore(self) -> list[Finding]:
        """Makes the folder this run's again, if it has been deleted since it was claimed."""
        log = self.path / "metrics.jsonl"
        has_lost_log = self._log is not None and not log.exists()
        if self._config is None or ((self.path / "config.yaml").exists() and not has_lost_log):
            return []
        if self._lock:
            self._lock.renew()
        self._adopt(self._config)
        if self._log is not None and has_lost_log:
            with self._log as lines:
                lines.seek(0)
                self.write(log.name, lines)
            self._log = log.open("a+", encoding="utf-8")
        message = f"{self.path} was deleted while the run was using it, and has been made again"
        return [Finding("run-folder-deleted", "warning", message, why="its earlier checkpoints are gone")]

    def unlock(self) -> None:
        if self._log:
            self._log.close()
        if self._lock:
            self._lock.release()

    def claim(self, config: Config) -> list[Finding]:
        """Make the folder a new run's. What an earlier run trained is moved aside, never deleted."""
        findings = [] if self.claimed else self._clear()
        self._adopt(config)
        return findings

    def continue_from(self, config: Config, step: int, log: Path) -> list[Finding]:
        """Make the folder that of a run at `step`, whose steps so far are in `log`."""
        lines = [
            line for line in read_log(log) if line["step"] < step or (line["step"] == step and "split" not in line)
        ]
        later = [path for path in checkpoints_in(self.checkpoints) if step_of(path) > step]
        finished = self.path / FINISHED
        earlier = self._next_earlier()
        for path in later:
            (earlier / "checkpoints").mkdir(parents=True, exist_ok=True)
            path.rename(earlier / "checkpoints" / path.name)
        if finished.exists():
            # model/ stays until the new one replaces it.
            earlier.mkdir(parents=True, exist_ok=True)
            if (self.path / "model").exists():
                shutil.copytree(self.path / "model", earlier / "model", copy_function=_link_or_copy)
            finished.rename(earlier / FINISHED)
            if (self.path / SCORES).exists():
                (self.path / SCORES).rename(earlier / SCORES)
        self._adopt(config)
        self.write("metrics.jsonl", (json.dumps(line) + "\n" for line in lines))
        message = f"what this folder held beyond step {step} is now in {earlier}"
        return [Finding("earlier-run-kept", "note", message)] if earlier.exists() else []

    def _adopt(self, config: Config) -> None:
        self.claimed = True
        self._config = config
        self.path.mkdir(parents=True, exist_ok=True)
        self.write("config.yaml", [_SIGNATURE, to_yaml(config)])

    def _next_earlier(self) -> Path:
        folders = (self.path / "earlier" / str(number) for number in count(1))
        return next(folder for folder in folders if not folder.exists())

    def _clear(self) -> list[Finding]:
        present = [self.path / name for name in _FILES if (self.path / name).exists()]
        if not self.holds_run:
            for file in (each for each in present[1:] if each.is_file()):
                file.unlink()
            return []
        earlier = self._next_earlier()
        earlier.mkdir(parents=True)
        shutil.copy(present[0], earlier)  # config.yaml stays, since by it the folder is known to be ours.
        for file in reversed(present[1:]):
            file.rename(earlier / file.name)
        return [Finding("earlier-run-kept", "note", f"the run that was in this folder is now in {earlier}")]

    def write_report(self, report: Report) -> None:
        self.write_json("report.json", report.to_dict())
        # The steps in the folder are another run's if this one was refused.
        log = [] if report.status in ("refused", "checked") else read_log(self.path / "metrics.jsonl")
        self.write("report.html", [report_page(report, log, self.path.resolve().name)])

    def holds_report(self, report: Report) -> bool:
        with suppress(OSError, ValueError):
            return bool(json.loads((self.path / "report.json").read_bytes()) == finite(report.to_dict()))
        return False

    def write_json(self, name: str, content: Mapping[str, Any], indent: int | None = 2) -> None:
        self.write(name, [json.dumps(finite(content), indent=indent), "\n"])

    def write_skipped(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.write("skipped.jsonl", (json.dumps(row) + "\n" for row in rows))

    def write(self, name: str, parts: Iterable[str]) -> None:
        with durable.replacing(self.path / name) as stream:
            stream.writelines(parts)

    def log(self, line: Mapping[str, Any]) -> None:
        self._log = self._log or (self.path / "metrics.jsonl").open("a+", encoding="utf-8")
        self._log.write(json.dumps(finite(line)) + "\n")
        self._log.flush()

    def sync_log(self) -> None:
        log = self.path / "metrics.jsonl"
        if log.exists():
            durable.sync(log)

    @contextmanager
    def staging(self, keep_as: str | None) -> Iterator[Path]:
        """A folder to fill, which then gets its name all at once, or is thrown away if it has none."""
        staged = durable.staging_name(self.path)
        staged.mkdir(parents=True)
        try:
            yield staged
            if keep_as is not None:
                durable.put_in_place(staged, self.path / keep_as)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)

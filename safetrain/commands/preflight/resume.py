"""Where a training run starts: at the beginning, at a checkpoint, or not at all because it is done."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from safetrain.commands.reporting.run_folder import FINISHED
from safetrain.commands.session import Session
from safetrain.config.keys import keys
from safetrain.config.record import decisive
from safetrain.data.cache import cache_key
from safetrain.findings import Finding, refusal, usage_error
from safetrain.findings.text import listed, override, shorten
from safetrain.models.weights import LoadedModel
from safetrain.training.checkpoint.store import MANIFEST, Checkpoint, DamagedError, checkpoints_in
from safetrain.training.job import Job

Facts = dict[str, Any]

_AFRESH = "resume=never to start again, which moves this run aside"


@dataclass(frozen=True)
class Start:
    """Only rank 0 has the `checkpoint`. `finished` is the report of a run that has nothing left to do."""

    state: Mapping[str, Any] | None = None
    checkpoint: Checkpoint | None = None
    finished: Mapping[str, Any] | None = None

    @property
    def step(self) -> int:
        return int(self.state["step"]) if self.state else 0


def facts_of(session: Session, job: Job, built: LoadedModel) -> Facts:
    """What decides the result. Nothing here depends on a library's version or on where a file is."""
    tokenizer = job.task.spec.tokenizer
    facts = {
        "settings": decisive(job.config),
        "model": {
            "the model": built.architecture,
            "the model's weights": built.fingerprint,
            "the model's size": sum(parameter.numel() for parameter in built.model.parameters()),
            "the tokenizer": cache_key(sorted(tokenizer.get_vocab().items()))[:12] if tokenizer else None,
            "the classes": job.task.labels,
        },
        "data": {
            **{f"the {split} data": place.digest[:12] for split, place in session.locations.items()},
            "the encoded rows": xxhash.xxh3_64_hexdigest(job.lengths["train"].astype("<i8").tobytes())[:12],
        },
    }
    return dict(json.loads(json.dumps(facts)))


def find_start(session: Session, job: Job, facts: Facts) -> Start:
    start = Start()
    with session.collective_checks() as found:
        if session.world.is_main:
            start = _decide(session, job, facts, found)
    state, finished = session.group.exchange([start.state, start.finished])[0]
    return Start(state, start.checkpoint, finished)


def _decide(session: Session, job: Job, facts: Facts, found: list[Finding]) -> Start:
    folder = session.folder
    asked = job.config.resume
    planned = job.plan.steps
    if asked == "never":
        return Start()
    by_path = asked not in ("auto", "must")
    record = None if by_path else _finished_record(folder.path)
    if record is not None:
        _compare(record["facts"], facts, folder.path, accepts_data=False)
        if (record["planned"], record["patience"]) == (planned, job.config.eval.patience):
            return Start(finished=record["report"])
    candidates = _named(asked) if by_path else checkpoints_in(folder.checkpoints)
    if not candidates:
        if asked == "must" or record is not None:
            raise refusal(
                "resume-mismatch",
                f"{folder.path} holds no checkpoint to go on from",
                _AFRESH if record else "resume=auto",
            )
        return Start()
    checkpoint = _newest_whole(candidates, found)
    state = checkpoint.state
    found += _compare(state["facts"], facts, checkpoint.path, accepts_data=by_path)
    if state["step"] > planned:
        message = f"the run has done {state['step']:,} steps, and {planned:,} are asked for"
        raise refusal("resume-mismatch", message, f"train.max_steps={state['planned']}, or {_AFRESH}")
    if state["planned"] != planned:
        message = f"the run was planned for {state['planned']:,} steps and now has {planned:,}"
        why = f"from step {state['step'] + 1:,} on, the rate follows the schedule of a run of that length"
        found.append(Finding("schedule-replanned", "note", message, why=why))
    return Start(state, checkpoint)


def _finished_record(folder: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((folder / FINISHED).read_bytes())) if (folder / "model").is_dir() else None
    except (OSError, ValueError):
        return None


def _named(text: str) -> list[Path]:
    """A checkpoint, or a run's folder."""
    path = Path(text).expanduser()
    if (path / MANIFEST).exists() or (path.name.startswith("step-") and path.is_dir()):
        return [path]
    found = checkpoints_in(path) or checkpoints_in(path / "checkpoints")
    if not found:
        raise usage_error(
            f"resume={text} is no checkpoint",
            "give auto, never, must, or a folder such as RUN/checkpoints/step-00000100",
        )
    return found


def _newest_whole(candidates: list[Path], found: list[Finding]) -> Checkpoint:
    damage: dict[Path, DamagedError] = {}
    for path in candidates:
        try:
            checkpoint = Checkpoint.verified(path)
        except DamagedError as error:
            damage[path] = error
            continue
        for each, harm in damage.items():
            found.append(
                Finding(
                    "checkpoint-damaged",
                    "warning",
                    f"{each} is damaged, so the run goes on from {path.name}",
                    why=str(harm),
                )
            )
        return checkpoint
    why = "; ".join(f"in {path.name}, {harm}" for path, harm in damage.items())
    raise refusal("checkpoint-damaged", f"every checkpoint in {candidates[0].parent} is damaged", _AFRESH, why)


def _compare(stored: Facts, now: Facts, place: Path, accepts_data: bool) -> list[Finding]:
    # A setting that a later release has added had its default.
    before = {key: keys()[key].default for key in now["settings"]} | stored["settings"]
    settings = {key: before[key] for key, value in now["settings"].items() if before[key] != value}
    model = [name for name, value in stored["model"].items() if now["model"].get(name, value) != value]
    data = [name for name in {**stored["data"], **now["data"]} if stored["data"].get(name) != now["data"].get(name)]
    if settings and data == ["the encoded rows"]:
        data = []  # That is the settings' doing.
    if settings or model or (data and not accepts_data):
        why = "; ".join(
            f"{key} was {shorten(str(old))} and is {shorten(str(now['settings'][key]))}"
            for key, old in settings.items()
        )
        fix = _AFRESH
        if settings and not data and all(isinstance(old, str | int | float | None) for old in settings.values()):
            as_typed = {key: old if isinstance(old, str) else json.dumps(old) for key, old in settings.items()}
            fix = f"{' '.join(override(key, old) for key, old in as_typed.items())}, or {_AFRESH}"
        elif not settings and not model:
            fix = f"{override('resume', place)} to go on with the data as it is now, or {_AFRESH}"
        message = f"this is not the run in {place}: {listed([*settings, *model, *data])} changed"
        raise refusal("resume-mismatch", message, fix, why)
    message = f"{listed(data)} changed since {place.name}, so some rows may come twice in this epoch or not at all"
    return [Finding("resume-mismatch", "note", message)] if data else []

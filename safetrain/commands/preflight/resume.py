"""Where a training run starts: at the beginning, at a checkpoint, or not at all because it is done."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain.commands.preflight.earlier_release import corrected_keys, has_same_length
from safetrain.commands.preflight.facts import AFRESH, Differences, Facts
from safetrain.commands.reporting.run_folder import FINISHED
from safetrain.commands.session import Session
from safetrain.findings import Finding, refusal, usage_error
from safetrain.training.checkpoint.store import Checkpoint, DamagedError, checkpoints_in, named_checkpoints
from safetrain.training.job import Job


@dataclass(frozen=True)
class Start:
    """Only rank 0 has the `checkpoint`. `finished` is the report of a run that has nothing left to do.

    With `forgets_best`, the validations so far cannot be compared with those to come.
    """

    state: Mapping[str, Any] | None = None
    checkpoint: Checkpoint | None = None
    finished: Mapping[str, Any] | None = None
    forgets_best: bool = False

    @property
    def step(self) -> int:
        return int(self.state["step"]) if self.state else 0


def find_start(session: Session, job: Job, facts: Facts, inherited: Collection[str]) -> Start:
    start = Start()
    with session.collective_checks() as found:
        if session.world.is_main:
            start = _decide(session, job, facts, corrected_keys(session.given, inherited), found)
    state, finished, forgets_best = session.group.exchange([start.state, start.finished, start.forgets_best])[0]
    return Start(state, start.checkpoint, finished, forgets_best)


def _decide(session: Session, job: Job, facts: Facts, correctable: Collection[str], found: list[Finding]) -> Start:
    folder = session.folder
    asked = job.config.resume
    planned = job.plan.steps
    if asked == "never":
        return Start()
    by_path = asked not in ("auto", "must")
    record = None if by_path else _finished_record(folder.path)
    if record is not None:
        changed = Differences.between(record["facts"], facts, correctable)
        changed.require_same_run(folder.path, accepts_data=False)
        is_as_long = record["planned"] == planned or (changed.corrected and has_same_length(folder.path, job.config))
        has_same_export = record.get("dtype", "fp32") == job.config.export.dtype
        if is_as_long and has_same_export and record["patience"] == job.config.eval.patience:
            found += changed.of_finished_run(folder.path)
            # Only a call tells the direction of a score that a user's function returns in a dict.
            objective = job.task.objective
            direction = {"lower_is_better": objective.lower_is_better} if objective in job.task.known_metrics else {}
            return Start(finished=record["report"] | direction)
    candidates = _named(asked) if by_path else checkpoints_in(folder.checkpoints)
    if not candidates:
        if asked == "must" or record is not None:
            message = f"{folder.path} holds no checkpoint to go on from"
            raise refusal("resume-mismatch", message, AFRESH if record else "resume=auto")
        return Start()
    checkpoint = _newest_whole(candidates, found)
    state = checkpoint.state
    changed = Differences.between(state["facts"], facts, correctable)
    changed.require_same_run(checkpoint.path, accepts_data=by_path)
    found += changed.of_resumed_run(checkpoint.path, state["step"])
    if state["step"] > planned:
        message = f"the run has done {state['step']:,} steps, and {planned:,} are asked for"
        raise refusal("resume-mismatch", message, f"train.max_steps={state['planned']}, or {AFRESH}")
    if state["planned"] != planned:
        message = f"the run was planned for {state['planned']:,} steps and now has {planned:,}"
        why = f"from step {state['step'] + 1:,} on, the rate follows the schedule of a run of that length"
        found.append(Finding("schedule-replanned", "note", message, why=why))
    return Start(state, checkpoint, forgets_best=bool(changed.selection or changed.corrected))


def _finished_record(folder: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((folder / FINISHED).read_bytes())) if (folder / "model").is_dir() else None
    except (OSError, ValueError):
        return None


def _named(text: str) -> list[Path]:
    found = named_checkpoints(text)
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
    raise refusal("checkpoint-damaged", f"every checkpoint in {candidates[0].parent} is damaged", AFRESH, why)

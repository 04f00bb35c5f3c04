"""One short function for each command."""

import sys
import time
from collections.abc import Sequence

import numpy as np
import torch

from safetrain.checks.bad_rows import count_rows
from safetrain.config.schema import Config
from safetrain.findings import Report, SafetrainError
from safetrain.findings.text import counted, format_metrics
from safetrain.models.randomness import random_state_kept
from safetrain.ranks.ending import STOPPED
from safetrain.run.predictions import kept_columns, output_path, predictions, write_predictions
from safetrain.run.progress import counting_rows
from safetrain.run.quiet import libraries_restored, quieten_libraries
from safetrain.run.readiness import claim_folder, dry_run, get_ready, get_rows, verified_engine
from safetrain.run.session import Session
from safetrain.run.training import check_disk, train
from safetrain.training.evaluation import evaluate, infer, rows_to_score


def execute(command: str, config: Config, argv: Sequence[str], started: float) -> int:
    """Run a command on this rank, and return the exit status that all ranks share."""
    try:
        session = Session(command, config, argv, started)
    except SafetrainError as error:  # The ranks have not met, so each speaks for itself.
        print(error, file=sys.stderr)
        return STOPPED
    return _execute(session)


def execute_for_report(command: str, config: Config, argv: Sequence[str]) -> Report:
    """For a caller that lives on: its logging, random generators and torch settings are put back."""
    session, deterministic = (
        Session(command, config, argv, time.monotonic()),
        torch.are_deterministic_algorithms_enabled(),
    )
    with libraries_restored(), random_state_kept():
        try:
            _execute(session)
        finally:
            torch.use_deterministic_algorithms(deterministic)
    return session.report


def _execute(session: Session) -> int:
    quieten_libraries(show_downloads=session.world.is_main and session.terminal.out.is_interactive)
    commands = {"prepare": prepare, "check": check, "train": train, "eval": assess, "predict": predict}
    return session.execute(commands[session.command])


def prepare(session: Session) -> None:
    session.report.checks_not_run |= dict.fromkeys(("checkpoint", "dry run"), "prepare loads no weights")
    claim_folder(session, get_rows(session))


def check(session: Session) -> None:
    ready = get_ready(session)
    check_disk(session, ready, resumes=False)
    dry_run(session, ready)
    claim_folder(session, ready.prepared)


def assess(session: Session) -> None:
    ready = get_ready(session)
    claim_folder(session, ready.prepared)
    session.group.pulse.enter("evaluation")
    engine = verified_engine(session, ready)
    indices = rows_to_score(ready.job, "test")
    with counting_rows(session, len(indices)) as advance:
        session.report.metrics["test"] = metrics = evaluate(ready.job, engine, "test", indices, advance)
    engine.close()
    session.say(format_metrics(metrics))


def predict(session: Session) -> None:
    with session.together():
        path = output_path(session.config, session.locations["input"])
    ready = get_ready(session)
    prepared = ready.prepared
    with session.together():
        kept = kept_columns(session.config, prepared.main.source)
    claim_folder(session, prepared)
    session.group.pulse.enter("prediction")
    engine = ready.new_engine()
    with counting_rows(session, len(prepared.main)) as advance:
        outputs = infer(ready.job, engine, "input", np.arange(len(prepared.main)), advance)[1]
    engine.close()
    if session.world.is_main:
        write_predictions(path, predictions(prepared, outputs, kept))
    without = f", and {counted(bad, 'row')} with a reason instead" if (bad := count_rows(prepared.left_out)) else ""
    session.outcome = f"{counted(prepared.records['input'], 'prediction')}{without}: {path}"

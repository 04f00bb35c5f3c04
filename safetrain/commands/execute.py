"""One short function for each command."""

import sys
import time
from collections.abc import Sequence

import numpy as np

from safetrain.checks.bad_rows import count_rows
from safetrain.commands.global_state import process_restored, quieten_libraries
from safetrain.commands.predictions import kept_columns, output_path, predictions, write_predictions
from safetrain.commands.preflight.stages import claim_folder, dry_run, prepare_data, run_preflight, verified_strategy
from safetrain.commands.reporting.progress import counting_rows
from safetrain.commands.session import Session
from safetrain.commands.train import check_disk, train
from safetrain.config.schema import Config
from safetrain.distributed.outcome import STOPPED
from safetrain.findings import Report, SafetrainError
from safetrain.findings.text import counted, format_metrics
from safetrain.training.evaluation import evaluate, infer, rows_to_score
from safetrain.training.fast_paths.registries import sdpa_wrapped


def execute(command: str, config: Config, argv: Sequence[str], started: float) -> int:
    """Run a command on this rank, and return the exit status that all ranks share."""
    try:
        session = Session(command, config, argv, started)
    except SafetrainError as error:  # The ranks have not met, so each speaks for itself.
        print(error, file=sys.stderr)
        return STOPPED
    return _execute(session)


def execute_for_report(command: str, config: Config, argv: Sequence[str]) -> Report:
    """For a caller that lives on, and finds its process as it left it."""
    with process_restored():
        session = Session(command, config, argv, time.monotonic())
        _execute(session)
    return session.reporter.report


def _execute(session: Session) -> int:
    quieten_libraries(show_downloads=session.world.is_main and session.reporter.terminal.out.is_interactive)
    commands = {"prepare": prepare, "check": check, "train": train, "eval": assess, "predict": predict}
    with sdpa_wrapped():
        return session.execute(commands[session.command])


def prepare(session: Session) -> None:
    session.reporter.report.checks_not_run |= dict.fromkeys(("checkpoint", "dry run"), "prepare loads no weights")
    claim_folder(session, prepare_data(session))


def check(session: Session) -> None:
    preflight = run_preflight(session)
    check_disk(session, preflight, resumes=False)
    dry_run(session, preflight)
    claim_folder(session, preflight.prepared)


def assess(session: Session) -> None:
    preflight = run_preflight(session)
    claim_folder(session, preflight.prepared)
    session.group.activity.enter("evaluation")
    strategy = verified_strategy(session, preflight)
    indices = rows_to_score(preflight.job, "test")
    with counting_rows(session.reporter.terminal if session.world.is_main else None, len(indices)) as advance:
        session.reporter.report.metrics["test"] = metrics = evaluate(preflight.job, strategy, "test", indices, advance)
    strategy.close()
    session.reporter.say(format_metrics(metrics))


def predict(session: Session) -> None:
    with session.together():
        path = output_path(session.config, session.locations["input"])
    preflight = run_preflight(session)
    prepared = preflight.prepared
    with session.together():
        kept = kept_columns(session.config, prepared.main.source)
    claim_folder(session, prepared)
    session.group.activity.enter("prediction")
    strategy = preflight.new_strategy()
    with counting_rows(session.reporter.terminal if session.world.is_main else None, len(prepared.main)) as advance:
        outputs = infer(preflight.job, strategy, "input", np.arange(len(prepared.main)), advance)[1]
    strategy.close()
    if session.world.is_main:
        write_predictions(path, predictions(prepared, outputs, kept))
    without = f", and {counted(bad, 'row')} with a reason instead" if (bad := count_rows(prepared.left_out)) else ""
    session.reporter.result = f"{counted(prepared.records['input'], 'prediction')}{without}: {path}"

"""Running a command on this rank."""

import sys
import time
from collections.abc import Sequence

from safetrain.commands.audit import audit
from safetrain.commands.check import check
from safetrain.commands.eval import evaluate_model
from safetrain.commands.global_state import process_restored, quieten_libraries
from safetrain.commands.plan import plan
from safetrain.commands.predict import predict
from safetrain.commands.prepare import prepare
from safetrain.commands.session import Session
from safetrain.commands.train import train
from safetrain.config.schema import Config
from safetrain.distributed.outcome import STOPPED
from safetrain.findings import Report, SafetrainError
from safetrain.training.fast_paths.registries import sdpa_wrapped

_COMMANDS = {
    "prepare": prepare,
    "plan": plan,
    "check": check,
    "train": train,
    "eval": evaluate_model,
    "predict": predict,
    "audit": audit,
}


def execute(command: str, config: Config, argv: Sequence[str], started: float) -> int:
    """Run a command on this rank, and return the exit status that all ranks share."""
    try:
        session = Session(command, config, argv, started)
    except SafetrainError as error:  # The ranks have not met, so each prints its own.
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
    with sdpa_wrapped():
        return session.execute(_COMMANDS[session.command])

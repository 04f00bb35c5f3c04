"""From an exception on this rank to the ending that it stands for."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from safetrain.config.schema import Config
from safetrain.findings import Finding, SafetrainError
from safetrain.findings.codes import INVALID_CONFIG
from safetrain.findings.text import describe_error
from safetrain.ranks.ending import CRASHED, SIGNALLED, STOPPED, WRONG_COMMAND, Ending

DRY_RUN = "the dry run"


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def signals_raise() -> Iterator[Callable[[], None]]:
    """SIGINT and SIGTERM raise Signalled, once. Call the result to hold them off while the report is written."""
    armed = threading.Event()
    armed.set()

    def handle(number: int, frame: FrameType | None) -> None:
        if armed.is_set():
            armed.clear()
            raise Signalled(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield armed.clear
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def ending_of(error: BaseException, phase: str, config: Config, several_ranks: bool) -> Ending:
    if isinstance(error, Signalled):
        return Ending(SIGNALLED + error.number)
    if isinstance(error, SafetrainError):
        findings = tuple(error.report.findings)
        return Ending(WRONG_COMMAND if any(f.code == INVALID_CONFIG for f in findings) else STOPPED, findings)
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return Ending(STOPPED, (_out_of_memory(phase, config),), trace)
    message, fix = f"{phase} raised {describe_error(error)}", "see the traceback in report.json"
    if phase == DRY_RUN:
        code = "rank-failed" if several_ranks else "dry-run-failed"
        return Ending(STOPPED, (Finding(code, "error", message, fix),), trace)
    return Ending(CRASHED, (Finding("rank-failed", "error", message, fix),) if several_ranks else (), trace)


def _out_of_memory(phase: str, config: Config) -> Finding:
    budget = config.train.micro_batch_tokens
    remedies = [f"train.micro_batch_tokens={budget // 4}"] if budget != "auto" and budget >= 4 else []
    remedies += [] if config.train.gradient_checkpointing else ["train.gradient_checkpointing=true"]
    fix = ", or ".join([*remedies, "lower data.max_length"])
    return Finding("out-of-memory", "error", f"{phase} ran out of memory", fix)

"""From an exception on this rank to the ending that it stands for."""

import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from safetrain.config.schema import Config
from safetrain.findings import Finding, SafetrainError
from safetrain.findings.codes import INVALID_CONFIG
from safetrain.findings.text import describe_error
from safetrain.ranks.blame import NETWORK_ADVICE
from safetrain.ranks.ending import CRASHED, SIGNALLED, STOPPED, WRONG_COMMAND, Ending
from safetrain.ranks.pulse import DRY_RUN, HANDSHAKE, Pulse, describe_place
from safetrain.ranks.signals import on_stop_signals

_BROKEN_CONNECTION = re.compile(r"Connection (closed|reset|refused)|Broken pipe|/gloo/transport/")


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def signals_raise() -> Iterator[Callable[[], None]]:
    """SIGINT and SIGTERM raise Signalled, once. Call the result to hold them off while the report is written."""
    armed = threading.Event()
    armed.set()

    def handle(number: int) -> None:
        if armed.is_set():
            armed.clear()
            raise Signalled(number)

    with on_stop_signals(handle):
        yield armed.clear


def ending_of(error: BaseException, pulse: Pulse, several_ranks: bool, less_memory: str) -> Ending:
    """`less_memory` is the fix to offer if memory ran out."""
    if isinstance(error, Signalled):
        return Ending(SIGNALLED + error.number)
    if isinstance(error, SafetrainError):
        findings = tuple(error.report.findings)
        return Ending(WRONG_COMMAND if any(f.code == INVALID_CONFIG for f in findings) else STOPPED, findings)
    trace, place = "".join(traceback.format_exception(error)), describe_place(pulse.phase, pulse.step)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return Ending(STOPPED, (Finding("out-of-memory", "error", f"{place} ran out of memory", less_memory),), trace)
    status, code, fix = CRASHED, "rank-failed", "see the traceback in report.json"
    if pulse.phase == HANDSHAKE:
        status, code, fix = STOPPED, "collective-failed", NETWORK_ADVICE
    elif pulse.phase == DRY_RUN:
        status, code = STOPPED, code if several_ranks else "dry-run-failed"
    elif not several_ranks:
        return Ending(CRASHED, (), trace)
    is_echo = isinstance(error, torch.distributed.DistError) or bool(_BROKEN_CONNECTION.search(str(error)))
    return Ending(status, (Finding(code, "error", f"{place} raised {describe_error(error)}", fix),), trace, (), is_echo)


def less_memory(config: Config, largest_batch: int) -> str:
    """`largest_batch` is the most tokens in any forward pass so far planned, which may be well under the budget."""
    remedies = [f"train.micro_batch_tokens={largest_batch // 2}"] if largest_batch > 1 else []
    remedies += [] if config.train.gradient_checkpointing else ["train.gradient_checkpointing=true"]
    return ", or ".join([*remedies, "lower data.max_length"])

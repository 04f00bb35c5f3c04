"""One command on one rank, from joining the others to the report and the exit status."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from safetrain.checks.waivers import refuses, waive
from safetrain.commands.failures import outcome_of
from safetrain.commands.reporting import exit_summary
from safetrain.commands.reporting.run_folder import FINISHED, RunFolder, check_usable, run_folder_path
from safetrain.commands.reporting.terminal import Terminal
from safetrain.config.schema import Config
from safetrain.data.locating.locate import locate_for
from safetrain.distributed.group import Group
from safetrain.distributed.heartbeat import DRY_RUN, PREPARATION, describe_place
from safetrain.distributed.outcome import CRASHED, DONE, SIGNALLED, STOPPED, WRONG_COMMAND, Outcome, combine_messages
from safetrain.distributed.signals import Signalled, StopRequest, on_stop_signals
from safetrain.distributed.stall_detector import DEFAULT_HANDSHAKE_SECONDS, DEFAULT_STALL_SECONDS
from safetrain.distributed.watchdog import Watchdog
from safetrain.distributed.world import REPORT_FILE, World
from safetrain.findings import Finding, Report
from safetrain.findings.report import FORMAT, DryRun, Status
from safetrain.models.memory import is_out_of_main_memory
from safetrain.tasks.core.base import Purpose
from safetrain.training.memory import PassTooLargeError, less_main_memory, less_memory

_PATIENCE_SECONDS = 5.0
_STACK_LINES_SHOWN = 12


class _AgreedStop(Exception):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self.outcome = outcome


class Session:
    """`config` gains what `auto` picked as the run goes. Rank 0 speaks and writes, as long as it is alive."""

    def __init__(self, command: str, config: Config, argv: Sequence[str], started: float) -> None:
        """`started` is on the clock of time.monotonic."""
        self.command, self.config, self.started = command, config, started
        self._argv = argv
        self.purpose: Purpose = "eval" if command == "eval" else "predict" if command == "predict" else "train"
        # What a finished command says last.
        self.outcome = ""
        self.stall_seconds = (
            DEFAULT_STALL_SECONDS if config.checks.stall_seconds == "auto" else config.checks.stall_seconds
        )
        self.world = World.from_environment()
        self.group = Group(self.world, self.stall_seconds)
        self.report = Report(dry_runs=["not run"] * self.world.size)
        self.terminal = Terminal()
        self._folder: RunFolder | None = None
        # For the advice to give if memory runs out.
        self.largest_batch = 0
        self.device_count = self.world.size
        self.has_stepped = False
        self.stop = StopRequest(self.world.launched)
        self.saved_step: int | None = None
        # What lets the same command see that there is nothing left to do.
        self.finished_record: dict[str, Any] | None = None
        self._is_paused = self._was_finished = False
        # Undone before the last words are printed, also when the watchdog's thread prints them.
        self.on_conclusion = ExitStack()

    def execute(self, command: Callable[["Session"], None]) -> int:
        is_auto = self.config.checks.stall_seconds == "auto"
        handshake_seconds = DEFAULT_HANDSHAKE_SECONDS if is_auto else self.stall_seconds
        watchdog = Watchdog(self.group, self.stall_seconds, handshake_seconds, self._conclude)
        with on_stop_signals(self.stop), ExitStack() as cleanup:
            cleanup.callback(lambda: self._folder.unlock() if self._folder else None)
            try:
                try:
                    self._open_folder()
                    command(self)
                    self.group.exchange("done")
                finally:
                    self.stop.held = True
            except _AgreedStop as stop:
                status = watchdog.finish(stop.outcome)
            except (Exception, Signalled) as error:
                status = watchdog.fail(self._outcome_of(error))
                if self.world.size > 1:
                    return status  # Peers may be stuck in a collective, and closing would wait for them.
            else:
                status = watchdog.finish(Outcome())
        self.group.close_collectives()
        return status

    @contextmanager
    def together(self) -> Iterator[list[Finding]]:
        """Work with no collective in it, after which all ranks go on or all stop. Add findings to the list."""
        found: list[Finding] = []
        outcome, raised = Outcome(), None
        try:
            yield found
        except Exception as error:
            outcome, raised = self._outcome_of(error), error
        findings = tuple(waive(finding, self.config.checks) for finding in [*found, *outcome.findings])
        refused = any(refuses(finding, self.config.checks) for finding in findings)
        own = replace(outcome, findings=findings, exit_status=outcome.exit_status or (STOPPED if refused else DONE))
        verdicts = self.group.exchange(own.to_dict(), _PATIENCE_SECONDS if raised else float("inf"))
        if raised and not verdicts:
            raise raised  # The others may have an hour of tokenising ahead. The watchdog stops them now.
        agreed = combine_messages(verdicts)
        if agreed.exit_status != DONE:
            raise _AgreedStop(agreed)
        self.tell(agreed.findings)

    def pause(self, number: int) -> NoReturn:
        """For all ranks together, after a signal or, with no `number`, because time has run out."""
        self._is_paused = True
        raise _AgreedStop(Outcome(SIGNALLED + number if number else DONE))

    def already_finished(self, report: Report) -> None:
        self.report, self._was_finished = report, True

    def tell(self, findings: tuple[Finding, ...] | list[Finding]) -> None:
        self.report.findings += findings
        if self.world.is_main:
            self.terminal.findings(findings)

    def say(self, line: str) -> None:
        if self.world.is_main:
            self.terminal.say(line)

    def summarise(self, lines: Iterable[tuple[str, str]]) -> None:
        if self.world.is_main:
            self.terminal.table(lines)

    @property
    def folder(self) -> RunFolder:
        assert self._folder is not None
        return self._folder

    def _open_folder(self) -> None:
        """Rank 0 names the folder: a name with the time in it would differ from rank to rank."""
        with self.together():
            self.locations = locate_for(self.command, self.config.data)
            path = run_folder_path(self.config, self.locations, self.purpose)
            if self.world.is_main:
                check_usable(path)
                folder = RunFolder(path, self.command)
                folder.lock()
                self._folder = folder
        path, inner = map(Path, self.group.exchange([str(path), str(self._folder.path if self._folder else path)])[0])
        self._folder = self._folder or RunFolder(inner, "train")
        self.config = self.config.updated({"output_dir": str(path)})

    def _outcome_of(self, error: BaseException) -> Outcome:
        return outcome_of(error, self.group.activity, self.world.size > 1, self._memory_advice(error))

    def _memory_advice(self, error: BaseException) -> str:
        if isinstance(error, PassTooLargeError):
            return less_memory(self.config, error.tokens, self.device_count)
        if is_out_of_main_memory(error) and (self.config.device != "cpu" or self.group.activity.phase == PREPARATION):
            return less_main_memory(self.world.local_size)
        return less_memory(self.config, self.largest_batch, self.device_count)

    def _conclude(self, outcome: Outcome) -> None:
        self.on_conclusion.close()
        report, status = self.report, outcome.exit_status
        report.findings += outcome.findings
        report.status, report.traceback = self._status(status), outcome.traceback
        if self.group.activity.phase == DRY_RUN and status != DONE:
            report.dry_runs = [self._dry_run_of(rank, outcome) for rank in range(self.world.size)]
        if status == CRASHED and outcome.traceback:
            self.terminal.complain(outcome.traceback)
        elif outcome.traceback and any(finding.code == "rank-stalled" for finding in outcome.findings):
            heading, *frames = outcome.traceback.splitlines()
            self.terminal.complain("\n".join([heading, *frames[-_STACK_LINES_SHOWN:]]))
        self.terminal.findings(outcome.findings)
        if copy := os.environ.get(REPORT_FILE):
            Path(copy).write_text(json.dumps(report.to_dict()), encoding="utf-8")
        if status == WRONG_COMMAND or self._folder is None:
            return
        try:
            self._write()
        except OSError as error:
            self.terminal.complain(f"report.json could not be written in {self.folder.path}: {error}")
            return
        self._last_words(status)

    def _write(self) -> None:
        """A run that has not begun leaves the one in the folder as it is, but for the report."""
        folder, report = self.folder, self.report
        if self._was_finished and folder.holds_report(report):
            return
        if not folder.holds_run:
            folder.claim(self.config)
        folder.write_report(report)
        if self.finished_record is not None and report.status == "finished":
            folder.write_json(FINISHED, {"format": FORMAT, **self.finished_record, "report": report.to_dict()})

    def _status(self, exit_status: int) -> Status:
        if self._is_paused:
            return "interrupted"
        if exit_status == DONE:
            return "checked" if self.command in ("check", "prepare") else "finished"
        if exit_status > SIGNALLED:
            return "interrupted"
        return "refused" if exit_status == STOPPED and not self.has_stepped else "failed"

    def _dry_run_of(self, rank: int, outcome: Outcome) -> DryRun:
        """A rank that was stopped by a peer has not finished its own rehearsal."""
        return "failed" if rank in outcome.failed_ranks else self.report.dry_runs[rank]

    def _last_words(self, exit_status: int) -> None:
        report, activity, where = self.report, self.group.activity, f"report: {self.folder.path / 'report.html'}"
        if self._was_finished:
            self.terminal.say(exit_summary.already_finished(self.folder.path))
        elif report.status == "finished":
            self.terminal.say(f"finished; {self.outcome}; {where}" if self.outcome else f"finished; {where}")
        elif report.status == "checked":
            self.terminal.say(f"no errors; {where}")
        elif report.status == "interrupted":
            self.terminal.complain(f"{exit_summary.interrupted(exit_status, self.saved_step)}; {where}")
        elif report.status == "refused":
            causes = [finding for finding in report.findings if refuses(finding, self.config.checks)]
            self.terminal.complain(f"{exit_summary.refused(causes, self.purpose == 'train')}; {where}")
        else:
            self.terminal.complain(f"failed in {describe_place(activity.phase, activity.step)}; {where}")
        if report.status in ("interrupted", "failed") and self.command == "train" and self.folder.holds_run:
            self.terminal.complain(
                exit_summary.how_to_resume(self._argv, self.folder.path, self.world, report.findings)
            )

"""Each planted fault under a plain Trainer and under safetrain, side by side: python -m benchmarks.faults

The faults of rows and models go to the same Trainer with and without `guard`. Those of whole runs go to a Trainer
and to the command.
"""

import logging
import re
import sys
import tempfile
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO

import transformers as hf

import safetrain
from benchmarks.planted import PLANTED, trainer_of


@dataclass(frozen=True)
class Seen:
    """`row` is None for a fault that sits in no single row."""

    outcome: str
    in_time: bool
    cause: bool
    row: bool | None

    @property
    def cells(self):
        return [self.outcome, *({True: "yes", False: "no", None: ""}[each] for each in (self.cause, self.row))]


@contextmanager
def listening():
    """All that is printed, logged or warned of."""
    said = StringIO()
    hf.logging.add_handler(handler := logging.StreamHandler(said))
    hf.logging.disable_default_handler()
    try:
        with redirect_stdout(StringIO()), redirect_stderr(said), warnings.catch_warnings():
            warnings.simplefilter("always")
            yield said
    finally:
        hf.logging.remove_handler(handler)


def plain(planted, folder):
    with listening() as said:
        trainer = trainer_of(planted, True, folder)
        outcome = "trains to the end"
        try:
            trainer.train()
        except Exception as error:
            said.write(str(error))
            outcome = f"crashes after {trainer.state.global_step} steps"
    # Every load reports a new head as missing, which is as it should be.
    text = re.sub(r"(?m)^(classifier|- MISSING).*$", "", said.getvalue())
    row = None if planted.row is None else bool(re.search(rf"(row|example|sample) {planted.row}\b", text))
    cause = bool(re.search(planted.cause, text))
    return Seen(outcome, outcome.startswith("crashes after 0") or (cause and outcome.startswith("trains")), cause, row)


def guarded(planted, folder):
    with listening():
        trainer = safetrain.guard(trainer_of(planted, True, folder))
        try:
            trainer.train()
        except safetrain.SafetrainError:
            assert trainer.state.global_step == 0
    found = [
        each for each in trainer.safetrain_report.findings if each.code == planted.code and each.severity != "note"
    ]
    row = None if planted.row is None else any(each.row == planted.row for one in found for each in one.examples)
    return Seen(f"{found[0].severity}[{found[0].code}]" if found else "missed", bool(found), bool(found), row)


def summary(name, column):
    rows = [each.row for each in column if each.row is not None]
    caught = sum(each.in_time for each in column)
    causes = sum(each.cause for each in column)
    named = f"{causes} causes and {sum(rows)} of {len(rows)} rows named"
    return f"{name}: {caught} of {len(column)} caught or prevented in time; {named}"


if __name__ == "__main__":
    from benchmarks.planted_runs import RUNS

    hf.logging.disable_progress_bar()
    print("| Fault | Trainer | Cause | Row | safetrain | Cause | Row |\n" + "|---" * 7 + "|")
    pairs = []
    for name, case in [*PLANTED.items(), *RUNS.items()]:
        with tempfile.TemporaryDirectory() as folder:
            pairs.append(
                [Seen(*each) for each in case(folder)] if name in RUNS else [plain(case, folder), guarded(case, folder)]
            )
        print(f"| {' | '.join([name.replace('_', ' '), *pairs[-1][0].cells, *pairs[-1][1].cells])} |", flush=True)
    theirs, ours = zip(*pairs, strict=True)
    print(f"\n{summary('Trainer', theirs)}\n{summary('safetrain', ours)}")
    sys.exit(not all(each.in_time and each.cause and each.row is not False for each in ours))

"""The rehearsal before step 1."""

import numpy as np

from safetrain.findings import Finding, SafetrainError
from safetrain.findings.finding import MAX_EXAMPLES
from safetrain.findings.text import counted, listed
from safetrain.models.twin import Twin
from safetrain.models.watch import OverrunError
from safetrain.strategies.base import Engine
from safetrain.training.evaluation import evaluate
from safetrain.training.job import Job
from safetrain.training.step import run_step

_ROWS_TO_SCORE = 2


def rehearse_on_twin(job: Job, twin: Twin) -> None:
    """This rank's first and longest batches, on the CPU and with no collective: an overrun here harms nothing.

    It catches indices that the model computes from several inputs, which no rule about one column can.
    """
    for step in dict.fromkeys([1, job.largest_step]):
        batch = job.step_batches(step)[0]
        if not isinstance(error := twin.run(batch.inputs).error, OverrunError):
            continue
        alone = [
            int(index)
            for nth, index in enumerate(batch.indices)
            if isinstance(
                twin.run({name: each[nth : nth + 1] for name, each in batch.inputs.items()}).error, OverrunError
            )
        ]
        examples = tuple(job.splits["train"].example(index) for index in sorted(alone)[:MAX_EXAMPLES])
        message = f"in step {step}, {error}"
        fix = "correct the rows; the model computes this index from them"
        raise SafetrainError.of(Finding("index-out-of-range", "error", message, fix, "", len(alone), (), examples))


def rehearse(job: Job, engine: Engine) -> list[Finding]:
    """Real steps and a little evaluation. The engine and its weights are spent afterwards.

    The largest step comes second, when the optimizer's state is in memory too.
    """
    unused: list[set[str]] = []
    for step in (1, job.largest_step):
        run_step(job, engine, step, before_update=lambda: unused.append(set(engine.unused_parameters())))
    for split in (name for name in job.splits if name != "train"):
        longest = np.argsort(-job.lengths[split].sum(axis=1), kind="stable")[:_ROWS_TO_SCORE]
        evaluate(job, engine, split, longest)
    if not unused or not (names := sorted(set.intersection(*unused))):
        return []
    message = f"{counted(len(names), 'parameter takes', 'parameters take')} no part in the loss: {listed(names, 4)}"
    return [Finding("unused-parameters", "note", message)]

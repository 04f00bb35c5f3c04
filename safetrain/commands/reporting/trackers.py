"""Copies of the metrics for TensorBoard, MLflow and Weights & Biases. None of them can end or hold up a run."""

import math
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetrain.findings import Finding
from safetrain.findings.text import describe_error
from safetrain.training.callbacks import Callback, Run
from safetrain.training.scoring import Evaluation
from safetrain.training.step import StepResult

_CLOSING_SECONDS = 30.0
_ID_FILE = ".safetrain-tracker-id"


@dataclass(frozen=True)
class TrackedRun:
    """`name` is the same for every attempt at one run. `done` is the steps that the attempts before have kept."""

    folder: Path
    name: str
    settings: Mapping[str, Any]
    done: int


class MetricStream:
    """Each step with its values, passed from the loop to one tracker's thread."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self.run_finished = False

    def put(self, step: int, values: dict[str, float]) -> None:
        self._queue.put((step, values))

    def end(self, run_finished: bool) -> None:
        self.run_finished = run_finished
        self._queue.put(None)

    def __iter__(self) -> Iterator[tuple[int, dict[str, float]]]:
        while entry := self._queue.get():
            yield entry


def _tensorboard(run: TrackedRun, stream: MetricStream) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.done + 1) as writer:
        for step, values in stream:
            for name, value in values.items():
                writer.add_scalar(name, value, step)


def _mlflow(run: TrackedRun, stream: MetricStream) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    folder = run.folder.resolve()
    asked = os.environ.get("MLFLOW_TRACKING_URI")
    client = MlflowClient(asked or f"sqlite:///{folder / 'mlflow.db'}")
    title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "safetrain")
    found = client.get_experiment_by_name(title)
    experiment = found.experiment_id if found else client.create_experiment(title, None if asked else str(folder))
    earlier = client.search_runs([experiment], f"tags.safetrain_run = '{run.name}'")
    own = (
        earlier[0] if earlier else client.create_run(experiment, tags={"safetrain_run": run.name}, run_name=folder.name)
    ).info.run_id
    if not earlier:
        client.log_batch(
            own, params=[Param(key, str(value)[:500]) for key, value in run.settings.items() if value is not None]
        )
    for step, values in stream:
        client.log_batch(own, [Metric(name, value, int(time.time() * 1000), step) for name, value in values.items()])
    client.set_terminated(own, "FINISHED" if stream.run_finished else "KILLED")


def _wandb(run: TrackedRun, stream: MetricStream) -> None:
    for name, value in {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_CONSOLE": "off"}.items():
        os.environ.setdefault(name, value)
    import wandb

    if os.environ.get("WANDB_MODE", "online") == "online" and not wandb.login(timeout=1):
        raise PermissionError("nobody is logged in; run `wandb login`, or set WANDB_MODE=offline")
    project = os.environ.get("WANDB_PROJECT", "safetrain")
    name = os.environ.get("WANDB_NAME", run.folder.name)
    own = wandb.init(project=project, name=name, id=run.name, resume="allow", dir=run.folder, config=dict(run.settings))
    # Its own steps can only rise, and a resumed run goes back to its checkpoint.
    own.define_metric("*", step_metric="step")
    for step, values in stream:
        own.log({"step": step, **values})
    own.finish(0 if stream.run_finished else 1)


_TRACKERS: dict[str, Callable[[TrackedRun, MetricStream], None]] = {
    "tensorboard": _tensorboard,
    "mlflow": _mlflow,
    "wandb": _wandb,
}


class Trackers(Callback):
    """Each tracker runs in a thread of its own."""

    def __init__(self, names: Sequence[str], tell: Callable[[list[Finding]], None]) -> None:
        self._tell = tell
        self._streams = {name: MetricStream() for name in names}
        self._threads: dict[str, threading.Thread] = {}
        self._has_finished = False

    def on_train_begin(self, run: Run) -> None:
        if not self._streams:
            return
        id_file = run.folder / _ID_FILE
        if not (run.step and id_file.exists()):
            id_file.write_text(uuid.uuid4().hex[:16])
        tracked = TrackedRun(run.folder, id_file.read_text(), run.config, run.step)
        for name in self._streams:
            self._threads[name] = threading.Thread(target=self._serve, args=(name, tracked), daemon=True)
            self._threads[name].start()

    def on_step_end(self, run: Run, result: StepResult) -> None:
        self._log(run.step, "train", {name: value for name, value in asdict(result).items() if name != "step"})

    def on_evaluate(self, run: Run, evaluation: Evaluation) -> None:
        self._log(run.step, evaluation.split, evaluation.metrics)

    def on_train_end(self, run: Run) -> None:
        self._has_finished = True

    def close(self) -> None:
        for stream in self._streams.values():
            stream.end(self._has_finished)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for name, thread in self._threads.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                self._warn(name, f"it has not answered for {_CLOSING_SECONDS:g} s", "")

    def _log(self, step: int, section: str, values: Mapping[str, float]) -> None:
        finite = {f"{section}/{name}": value for name, value in values.items() if math.isfinite(value)}
        for name, thread in self._threads.items():
            if thread.is_alive():
                self._streams[name].put(step, finite)

    def _serve(self, name: str, run: TrackedRun) -> None:
        try:
            _TRACKERS[name](run, self._streams[name])
        except Exception as error:  # Whatever the library raises.
            self._warn(
                name,
                describe_error(error),
                f"install safetrain's {name} extra" if isinstance(error, ImportError) else "",
            )

    def _warn(self, name: str, why: str, fix: str) -> None:
        self._tell([Finding("tracker-failed", "warning", f"{name} failed, and the run goes on without it", fix, why)])

"""The `predict` command."""

import numpy as np
import torch

from safetrain.checks.bad_rows import count_rows
from safetrain.commands.preflight.stages import claim_folder, run_preflight
from safetrain.commands.reporting.predictions import kept_columns, output_path, predictions, write_predictions
from safetrain.commands.reporting.progress import counting_rows
from safetrain.commands.session import Session
from safetrain.config.schema import Config
from safetrain.findings import usage_error
from safetrain.findings.text import counted
from safetrain.tasks.core.base import BaseTask
from safetrain.tasks.core.labelled import Labelled
from safetrain.training.evaluation import infer


def predict(session: Session) -> None:
    with session.collective_checks():
        path = output_path(session.config, session.locations["input"])
    preflight = run_preflight(session)
    prepared = preflight.prepared
    with session.collective_checks():
        kept = kept_columns(session.config, prepared.main.source)
        _set_outputs(prepared.task, session.config)
    claim_folder(session, prepared)
    session.group.activity.enter("prediction")
    strategy = preflight.new_strategy()
    preflight.release_files()
    torch.manual_seed(session.config.train.seed + session.world.rank)  # For sampling.
    with counting_rows(session.reporter.terminal if session.world.is_main else None, len(prepared.main)) as advance:
        outputs = infer(preflight.job, strategy, "input", np.arange(len(prepared.main)), advance)[1]
    strategy.close()
    if session.world.is_main:
        write_predictions(path, predictions(prepared, outputs, kept))
    bad = count_rows(prepared.left_out)
    without = f", and {counted(bad, 'row')} with a reason instead" if bad else ""
    session.reporter.result = f"{counted(prepared.records['input'], 'prediction')}{without}: {path}"


def _set_outputs(task: BaseTask, config: Config) -> None:
    task.keeps_probabilities = config.predict.probabilities
    if not config.predict.thresholds:
        return
    thresholds = task.spec.preprocessing_config.get("thresholds")
    if not thresholds or not isinstance(task, Labelled):
        why = "a run chooses them for two classes or multilabel, if it has a validation split"
        raise usage_error(f"{config.model.name} has no thresholds: {why}", "remove predict.thresholds")
    task.thresholds = thresholds

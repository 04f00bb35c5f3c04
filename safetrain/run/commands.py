"""One short function for each command."""

import gc

import numpy as np
import torch

from safetrain.checks.bad_rows import count_rows, skipped_rows
from safetrain.config.schema import Config
from safetrain.findings import Report
from safetrain.findings.text import counted, format_metrics
from safetrain.models.randomness import random_state_kept
from safetrain.ranks.pulse import TRAINING
from safetrain.run.journal import Journal, Silence
from safetrain.run.predictions import kept_columns, output_path, predictions, write_predictions
from safetrain.run.preparation import Prepared
from safetrain.run.progress import ProgressDisplay, counting_rows
from safetrain.run.quiet import libraries_restored, quieten_libraries
from safetrain.run.readiness import get_ready, get_rows, save_model
from safetrain.run.session import Session
from safetrain.training.best import Best
from safetrain.training.evaluation import evaluate, infer, rows_to_score
from safetrain.training.loop import Observer, fit, score, validate


def execute(command: str, config: Config) -> int:
    """Run a command on this rank, and return the exit status that all ranks share."""
    return _execute(Session(command, config))


def execute_for_report(command: str, config: Config) -> Report:
    """For a caller that lives on: its logging, random generators and torch settings are put back."""
    session, deterministic = Session(command, config), torch.are_deterministic_algorithms_enabled()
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
    _claim_folder(session, get_rows(session))


def check(session: Session) -> None:
    _claim_folder(session, get_ready(session).prepared)


def train(session: Session) -> None:
    ready = get_ready(session)
    job, pulse, best = ready.job, session.group.pulse, Best()
    pulse.enter(TRAINING)
    engine = ready.new_engine()
    _claim_folder(session, ready.prepared)
    observer: Observer = Silence()
    if session.world.is_main:
        display = ProgressDisplay(session.terminal, job.plan.steps)
        session.on_conclusion.callback(display.close)
        observer = Journal(session.report, session.folder, display)
    session.has_stepped = True
    exported = last = fit(job, engine, observer, best)
    unscored, keeps_best = last == job.plan.steps, job.config.eval.keep_best
    if not unscored:
        session.say(f"stopping early: no better {job.config.eval.metric} in {counted(best.stale, 'validation')}")
    if keeps_best and unscored:
        validate(job, engine, observer, last, best)
    if keeps_best and best.step is not None and best.step != last:
        session.say(f"keeping the weights of step {best.step}:  {format_metrics(best.metrics)}")
        engine.close()
        del engine
        gc.collect()
        engine = ready.new_engine(session.group.share(best.weights, ready.hardware.device))
        exported, session.report.metrics["validation"] = best.step, best.metrics
    # Before the last scores, so that nothing that goes wrong in them can cost the model.
    pulse.enter("the export")
    save_model(session, job, engine, "model")
    session.report.steps = {"planned": job.plan.steps, "done": last, "exported": exported}
    if unscored and not keeps_best:
        validate(job, engine, observer, last, best)
    if "test" in job.splits:
        score(job, engine, observer, exported, "test")
    engine.close()
    session.outcome = f"model: {session.folder.path / 'model'}"


def assess(session: Session) -> None:
    ready = get_ready(session)
    _claim_folder(session, ready.prepared)
    session.group.pulse.enter("evaluation")
    engine, indices = ready.new_engine(), rows_to_score(ready.job, "test")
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
    _claim_folder(session, prepared)
    session.group.pulse.enter("prediction")
    engine = ready.new_engine()
    with counting_rows(session, len(prepared.main)) as advance:
        outputs = infer(ready.job, engine, "input", np.arange(len(prepared.main)), advance)[1]
    engine.close()
    if session.world.is_main:
        write_predictions(path, predictions(prepared, outputs, kept))
    without = f", and {counted(bad, 'row')} with a reason instead" if (bad := count_rows(prepared.left_out)) else ""
    session.outcome = f"{counted(prepared.records['input'], 'prediction')}{without}: {path}"


def _claim_folder(session: Session, prepared: Prepared) -> None:
    if session.world.is_main:
        session.tell(session.folder.claim(session.config))
        if prepared.left_out:
            session.folder.write_skipped(skipped_rows(prepared.left_out))
    session.folder.claimed = True

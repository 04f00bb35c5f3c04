"""The `train` command."""

import json
import math
import time
from functools import partial
from pathlib import Path

from safetrain.commands.assessment.assess import Assessment
from safetrain.commands.assessment.baselines import has_meaningful_start
from safetrain.commands.exporting.saving import save_model
from safetrain.commands.preflight.disk import trained_parameters
from safetrain.commands.preflight.earlier_release import ENCODED_ROWS, finished_report, keep_stored_task, rows_corrected
from safetrain.commands.preflight.facts import facts_of
from safetrain.commands.preflight.reference import compute_references
from safetrain.commands.preflight.resume import Start, find_start
from safetrain.commands.preflight.stages import (
    Preflight,
    check_disk,
    claim_folder,
    dry_run,
    run_preflight,
    training_strategy,
)
from safetrain.commands.reporting.exit_summary import how_to_load
from safetrain.commands.reporting.logger import Logger
from safetrain.commands.reporting.model_card import model_card
from safetrain.commands.reporting.monitoring import Monitoring
from safetrain.commands.reporting.progress import ProgressDisplay
from safetrain.commands.reporting.trackers import Trackers
from safetrain.commands.session import AgreedStop, Session
from safetrain.config.keys import flattened
from safetrain.distributed.heartbeat import TRAINING
from safetrain.distributed.outcome import STOPPED
from safetrain.findings import Report
from safetrain.findings.text import counted, format_metrics
from safetrain.models.hub import PREPROCESSING_FILE
from safetrain.strategies.base import Strategy
from safetrain.training.best import Best
from safetrain.training.callbacks import Callback, Callbacks, Run
from safetrain.training.checkpoint.description import description_files
from safetrain.training.checkpoint.manager import CheckpointManager, checkpoint_bytes
from safetrain.training.checkpoint.restoring import restore, tensors_on_every_rank
from safetrain.training.generation import generates
from safetrain.training.loop import Loop, Paused


def train(session: Session) -> None:
    keeps_task = keep_stored_task(session)
    try:
        preflight = run_preflight(session)
    except AgreedStop as stop:
        finished = finished_report(session) if stop.outcome.exit_status == STOPPED else None
        if finished is None:
            raise
        session.reporter.tell([rows_corrected([ENCODED_ROWS], is_finished=True)])
        session.reporter.already_finished(Report.from_dict(finished))
        return
    job = preflight.job
    folder = session.folder
    facts = facts_of(session, preflight.job, preflight.built, keeps_task)
    start = find_start(session, job, facts, preflight.prepared.inherited)
    if start.finished is not None:
        session.reporter.already_finished(Report.from_dict(start.finished))
        return
    checkpoints = CheckpointManager(
        job,
        folder.checkpoints,
        facts,
        checkpoint_bytes(job.config, trained_parameters(preflight.built.model)),
        folder.sync_log,
    )
    check_disk(session, preflight, resumes=start.state is not None)
    if start.state and start.state["micro_batch_tokens"]["asked"] == job.config.train.micro_batch_tokens:
        job.token_budget = min(job.token_budget, start.state["micro_batch_tokens"]["used"])
    dry_run(session, preflight)
    compute_references(session, preflight)
    loop = _begin(session, preflight, start, checkpoints)
    try:
        last, is_validated = loop.fit(
            start.step, was_last=start.state is not None and start.state["planned"] == start.step
        )
    except Paused as pause:
        session.reporter.report.steps = {"planned": job.plan.steps, "done": pause.step}
        session.pause(pause.signum)
    finally:
        checkpoints.abandon()
        session.reporter.saved_step = checkpoints.step
    _finish(session, preflight, loop, last, is_validated)
    checkpoints.remove_unwanted()
    if session.world.is_main:
        folder.write("model/README.md", [model_card(job, session.reporter.report, facts)])
    session.reporter.finished_record = {
        "planned": job.plan.steps,
        "patience": job.config.eval.patience,
        "dtype": job.config.export.dtype,
        "facts": facts,
    }


def _begin(session: Session, preflight: Preflight, start: Start, checkpoints: CheckpointManager) -> Loop:
    job = preflight.job
    group = session.group
    folder = session.folder
    checkpoint = start.checkpoint
    group.activity.enter(TRAINING)
    weights = partial(tensors_on_every_rank, group, checkpoint, "weights", preflight.hardware.device)
    strategy = training_strategy(session, preflight, weights)
    best = restore(job, strategy, start.state, checkpoint) if start.state else Best()
    preflight.release_files()
    best = Best() if start.forgets_best else best
    if session.world.is_main and job.config.writes_checkpoints:
        checkpoints.description = description_files(job.task, job.config, strategy.model)
    is_own = checkpoint is not None and checkpoint.path.resolve().parent == folder.checkpoints.resolve()
    if checkpoint is not None:
        session.reporter.summarise([("resume", f"after step {start.step:,}, from {checkpoint.path}")])
        session.reporter.tell([] if is_own else folder.claim(session.config))
        session.reporter.tell(folder.continue_from(session.config, start.step, _log_beside(checkpoint.path)))
    claim_folder(session, preflight.prepared)
    checkpoints.step = start.step if group.exchange(is_own)[0] else None
    checkpoints.callbacks = _callbacks(session, preflight, start, strategy)
    session.reporter.has_stepped = True
    deadline = session.started + (job.config.train.max_seconds or math.inf)
    return Loop(job, strategy, checkpoints.callbacks, checkpoints, best, session.stop, deadline)


def _callbacks(session: Session, preflight: Preflight, start: Start, strategy: Strategy) -> Callbacks:
    job = preflight.job
    reporter = session.reporter
    world = session.world
    settings = flattened(session.config)
    run = Run(
        settings, session.folder.path, world.rank, world.size, job.plan.steps, start.step, strategy.model, reporter.say
    )
    built_in: list[Callback] = []
    if world.is_main:
        built_in.append(Logger(reporter.report, session.folder, job))
        built_in.append(Monitoring(job, strategy.shards_state, reporter.tell))
        built_in.append(Trackers(session.config.trackers, reporter.tell))
        built_in.append(ProgressDisplay(reporter.terminal, job.plan.steps))
    callbacks = Callbacks(run, [*built_in, *preflight.callbacks])
    reporter.on_conclusion.callback(callbacks.each, lambda callback: callback.close())
    if start.state:
        callbacks.load_state_dict(start.state.get("callbacks", {}))
        run.stop_requested = start.state.get("stop_requested", False) and start.state["planned"] == job.plan.steps
    return callbacks


def _log_beside(checkpoint: Path) -> Path:
    return checkpoint.resolve().parent.parent / "metrics.jsonl"


def _finish(session: Session, preflight: Preflight, loop: Loop, last: int, is_validated: bool) -> None:
    job = preflight.job
    best = loop.best
    exported = last
    run = loop.callbacks.run
    unscored = not is_validated
    keeps_best = job.config.eval.keep_best
    if run.stop_requested and last < job.plan.steps:
        session.reporter.say("stopping early: a callback has asked for it")
    elif is_validated:
        session.reporter.say(
            f"stopping early: no better {job.config.eval.metric} in {counted(best.stale, 'validation')}"
        )
    if keeps_best and unscored:
        loop.validate(last)
    if keeps_best and best.step is not None and best.step != last:
        session.reporter.say(f"keeping the weights of step {best.step}:  {format_metrics(best.metrics)}")
        loop.strategy.load_weights(session.group.share(best.weights, preflight.hardware.device))
        exported = best.step
        session.reporter.report.metrics["validation"] = best.metrics
    # Before the last scores, so that nothing that goes wrong in them can cost the model.
    session.group.activity.enter("the export")
    session.reporter.tell(save_model(session, job, loop.strategy, preflight.prepared.raw))
    session.reporter.report.steps = {"planned": job.plan.steps, "done": last, "exported": exported}
    session.reporter.report.steps |= {"skipped": len(job.skipped)} if job.skipped else {}
    if unscored and not keeps_best:
        loop.validate(last)
    if "test" in job.splits:
        loop.score(exported, "test")
    _assess(session, preflight, loop, exported)
    session.reporter.result = f"model: {session.folder.path / 'model'}"


def _assess(session: Session, preflight: Preflight, loop: Loop, exported: int) -> None:
    """What is optional is left out once `train.max_time` is over."""
    job = preflight.job
    report = session.reporter.report
    assessment = Assessment(session, job, loop.strategy, loop.evaluations_of(exported))
    if generates(job) and _has_time(loop, report, "generated answers"):
        assessment.add_answers()
    loop.callbacks.each(lambda callback: callback.on_train_end(loop.callbacks.run))
    if job.config.eval.before and has_meaningful_start(preflight) and _has_time(loop, report, "scores before training"):
        assessment.score_start()
    loop.strategy.close()
    for line in how_to_load(session.folder.path / "model", job.task.head, job.config):
        session.reporter.say(line)
    assessment.report()
    if report.thresholds:
        name = f"model/{PREPROCESSING_FILE}"
        record = json.loads((session.folder.path / name).read_bytes())
        record["thresholds"] = {label: each["threshold"] for label, each in report.thresholds.items()}
        session.folder.write_json(name, record)


def _has_time(loop: Loop, report: Report, what: str) -> bool:
    is_late = loop.strategy.all_reduce_max(time.monotonic() > loop.deadline)[0]
    if is_late:
        report.checks_not_run[what] = "train.max_time was over"
    return not is_late

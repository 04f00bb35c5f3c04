"""One short function for each command."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from safetrain.checks.bad_rows import skipped_rows
from safetrain.checks.collator import Collator
from safetrain.config.schema import Config
from safetrain.models.export import export
from safetrain.models.weights import Built, build_model
from safetrain.run.failures import DRY_RUN
from safetrain.run.journal import Journal, Silence
from safetrain.run.preparation import Prepared, prepare_rows
from safetrain.run.progress import ProgressDisplay
from safetrain.run.quiet import quieten_libraries
from safetrain.run.session import Session
from safetrain.run.summary import describe_data, describe_training
from safetrain.strategies.base import Engine
from safetrain.strategies.ddp import Ddp
from safetrain.strategies.hardware import Hardware, choose_hardware
from safetrain.training.dry_run import rehearse, rehearse_on_twin
from safetrain.training.job import Job
from safetrain.training.loop import Observer, fit, score
from safetrain.training.optimizer import optimizer_factory, peak_lr


@dataclass
class _Ready:
    """A checked job. `built` is an untouched model, or None once the dry run has spent it."""

    prepared: Prepared
    job: Job
    hardware: Hardware
    built: Built | None


def execute(command: str, config: Config) -> int:
    """Run a command on this rank, and return the exit status that all ranks share."""
    commands: dict[str, Callable[[Session], None]] = {"prepare": prepare, "check": check, "train": train}
    session = Session(config, trains=command == "train")
    quieten_libraries(show_downloads=session.world.is_main and session.terminal.out.is_interactive)
    return session.execute(commands[command])


def prepare(session: Session) -> None:
    session.report.checks_not_run |= dict.fromkeys(("checkpoint", "dry run"), "prepare loads no weights")
    _claim_folder(session, _prepare(session))


def check(session: Session) -> None:
    _claim_folder(session, _check(session).prepared)


def train(session: Session) -> None:
    ready = _check(session)
    job = ready.job
    session.phase = "training"
    engine = _engine(ready)
    _claim_folder(session, ready.prepared)
    observer: Observer = Silence()
    if session.folder is not None:
        display = ProgressDisplay(session.terminal, job.plan.steps)
        session.on_conclusion.callback(display.close)
        observer = Journal(session.report, session.folder, display)
    session.has_stepped = True
    fit(job, engine, observer)
    # Before the last scores, so that nothing that goes wrong in them can cost the model.
    session.phase = "the export"
    _save(session, job, "model", engine)
    session.phase = "the last evaluation"
    for split in ("validation", "test"):
        score(job, engine, observer, job.plan.steps, split)
    engine.close()


def _prepare(session: Session) -> Prepared:
    with session.together() as found:
        prepared = prepare_rows(session.config, session.locations, session.report, found)
    task = prepared.task
    budgets = {"data.max_length": task.budget.source, "data.max_target_length": task.budget.target}
    session.config = task.config.updated({key: n for key, n in budgets.items() if n and not task.tokenised})
    if session.world.is_main:
        session.terminal.table(describe_data(prepared))
    return prepared


def _check(session: Session) -> _Ready:
    with session.together():
        hardware = choose_hardware(session.config, session.world)
    prepared = _prepare(session)
    config = session.config = _resolved(session.config, hardware)
    task, budget = prepared.task, int(config.train.micro_batch_tokens)
    job = Job(config, task, prepared.splits, Collator(task, prepared.limits), session.group, budget)
    with session.together() as found:
        ready = _Ready(prepared, job, hardware, build_model(task.spec, task.head, config))
        assert ready.built is not None
        found += ready.built.findings
    if session.world.is_main:
        session.terminal.table(describe_training(job, ready.built, hardware))
    session.group.open_collectives(hardware.device)
    if config.checks.dry_run:
        _dry_run(session, ready)
    else:
        session.report.checks_not_run["dry run"] = "checks.dry_run=false"
    return ready


def _resolved(config: Config, hardware: Hardware) -> Config:
    """The config with what `auto` picked."""
    budget = config.train.micro_batch_tokens
    return config.updated(
        {
            "device": hardware.device.type,
            "strategy": "ddp",
            "nproc": hardware.world.local_size,
            "train.lr": peak_lr(config),
            "train.precision": hardware.precision,
            "train.micro_batch_tokens": hardware.default_token_budget if budget == "auto" else budget,
        }
    )


def _dry_run(session: Session, ready: _Ready) -> None:
    session.phase = DRY_RUN
    with session.together():
        if ready.prepared.twin is not None:
            rehearse_on_twin(ready.job, ready.prepared.twin)
    engine = _engine(ready)
    findings = rehearse(ready.job, engine, partial(_save, session, ready.job, None))
    engine.close()
    del engine
    gc.collect()
    with session.together() as found:
        found += findings
    session.report.dry_runs = ["passed"] * session.world.size
    if session.world.is_main:
        session.terminal.table([("dry run", "passed" if session.world.size == 1 else "passed on every rank")])


def _engine(ready: _Ready) -> Engine:
    """Each engine gets a model of its own, so nothing of a rehearsal can reach the run."""
    job = ready.job
    model = (ready.built or build_model(job.task.spec, job.task.head, job.config)).model
    ready.built = None
    return Ddp(model, optimizer_factory(job.config.train), ready.hardware, job.config)


def _claim_folder(session: Session, prepared: Prepared) -> None:
    if session.folder is not None:
        session.tell(session.folder.claim(session.config))
        if prepared.left_out:
            session.folder.write_skipped(skipped_rows(prepared.left_out))


def _save(session: Session, job: Job, name: str | None, engine: Engine) -> None:
    if session.folder is not None:
        with session.folder.staging(name) as staged:
            export(engine.model, job.task.spec.tokenizer, job.task.recipe(), staged)
    # The others wait here, with no time-out, and not in their next collective.
    session.group.exchange("saved")

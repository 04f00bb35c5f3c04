"""Fitting a run into the memory that there is, before any weight is downloaded."""

from dataclasses import replace
from typing import Any

from safetrain.checks.collator import Collator
from safetrain.commands.preflight.preparation import Prepared
from safetrain.commands.session import Session
from safetrain.config.schema import Config
from safetrain.findings import Finding, SafetrainError
from safetrain.findings.text import describe_error, format_bytes
from safetrain.planning.estimator import Estimator
from safetrain.planning.footprint import Footprint
from safetrain.planning.machine import Machine
from safetrain.planning.options import BUDGET, Planner
from safetrain.strategies.hardware import Hardware
from safetrain.training.job import Job

# Weights, gradients and Adam's two moments, in fp32.
_BYTES_A_PARAMETER = 16
# A model whose training state is a smaller share of the memory is left to the dry run.
_SHARE_WORTH_PLANNING = 1 / 32
# The estimate has been this much too high at worst. A run is refused only if it would not fit even then.
_LARGEST_ERROR = 0.1


def planner_for(session: Session, prepared: Prepared, machine: Machine) -> Planner:
    config = session.config
    task = prepared.task
    hardware = machine.hardware
    collate = Collator(task, prepared.limits)
    job = Job(
        config,
        task,
        prepared.splits,
        collate,
        session.group,
        1,
        False,
        hardware.call_cost,
        session.reporter.tell,
        prepared.records_by_source,
    )
    return Planner(Estimator(job, hardware), machine, config)


def fit_in_memory(session: Session, prepared: Prepared, hardware: Hardware) -> None:
    """Settles what the user has left to `auto`, or refuses the run. Rank 0 plans, for the smallest device."""
    own = Machine.of(hardware, session.config)
    devices, hosts = zip(*session.group.exchange([own.gpu_memory, own.host_memory]), strict=True)
    if len(hardware.replicas) > 1:
        hardware = replace(hardware, world=replace(hardware.world, size=hardware.device_count))
    machine = Machine(hardware, min(filter(None, devices), default=None), min(hosts))
    settings: dict[str, Any] = {}
    with session.collective_checks() as found:
        try:
            settings = _settle(session, planner_for(session, prepared, machine), found) if session.world.is_main else {}
        except SafetrainError:
            pass  # Building the real model will say the same, along with all else that it finds.
        except Exception as error:  # A model may raise anything without its weights.
            session.reporter.report.checks_not_run["memory estimate"] = describe_error(error)
    session.config = session.config.updated(session.group.exchange(settings)[0])


def _settle(session: Session, planner: Planner, found: list[Finding]) -> dict[str, Any]:
    config = session.config
    machine = planner.machine
    estimator = planner.estimator
    capacity = machine.gpu_memory or machine.host_memory / machine.hardware.world.local_size
    if estimator.parameters(config)[0] * _BYTES_A_PARAMETER < capacity * _SHARE_WORTH_PLANNING:
        return {}
    settings = {} if estimator.trains else _spread(session.given, planner)
    config = config.updated(settings)
    if session.given.train.micro_batch_tokens == "auto":
        settings[BUDGET] = settled_budget(planner, config)
        config = config.updated(settings)
    smallest = estimator.footprint(config.updated({BUDGET: 1}))
    if _certainly_exceeds(smallest, machine):
        found.append(_does_not_fit(smallest, planner))
    else:
        session.reporter.summarise([("memory", _expected(estimator.footprint(config), config, machine))])
    return settings


def settled_budget(planner: Planner, config: Config) -> int:
    """The default, or less if that would not fit. Where nothing is sure to fit, a pass holds one long row."""
    default = int(config.train.micro_batch_tokens)
    return planner.largest_budget(config) or min(default, planner.estimator.longest_row())


def _spread(given: Config, planner: Planner) -> dict[str, Any]:
    """For `eval` and `predict`: shards a model that fits no single device, and offloads one that fits not even all."""
    config = planner.config
    machine = planner.machine
    if given.strategy.name != "auto" or config.strategy.name != "ddp":
        return {}
    layouts: list[dict[str, Any]] = [{}]
    layouts += [{"strategy.name": "fsdp"}] if machine.hardware.world.size > 1 else []
    layouts += [{"strategy.name": "fsdp", "strategy.offload": True}] if machine.gpu_memory else []
    fitting = (each for each in layouts if planner.largest_budget(config.updated(each)))
    return dict(next(fitting, layouts[-1]))


def _certainly_exceeds(footprint: Footprint, machine: Machine) -> bool:
    least = 1 / (1 + _LARGEST_ERROR)
    if machine.gpu_memory and footprint.device_bytes * least > machine.gpu_memory:
        return True
    return footprint.host_bytes * least > machine.host_memory


def _does_not_fit(footprint: Footprint, planner: Planner) -> Finding:
    machine = planner.machine
    if machine.gpu_memory and footprint.device_bytes > machine.gpu_memory:
        needs = f"{format_bytes(footprint.device_bytes)} on each GPU, which has {format_bytes(machine.gpu_memory)}"
        why = f"with one row in a pass: {describe_parts(footprint)}"
    else:
        needs = f"{format_bytes(footprint.host_bytes)} of main memory, and has {format_bytes(machine.host_memory)}"
        why = "" if machine.gpu_memory else f"on each rank, with one row in a pass: {describe_parts(footprint)}"
    options = planner.options()[:1] if planner.estimator.trains else []
    if options:
        fix = " ".join(options[0].overrides) + ", which changes the result" * options[0].changes_result
        fix += "; `safetrain plan` lists more"
    elif planner.estimator.trains:
        fix = "a smaller model, or a larger machine; `safetrain plan` with plan.gpus and plan.gpu_memory says which"
    else:
        fix = "model.quantize=nf4, or a larger machine"
    return Finding("out-of-memory", "error", f"the run needs {needs}", fix, why)


def describe_parts(footprint: Footprint) -> str:
    return ", ".join(f"{part} {format_bytes(size)}" for part, size in footprint.parts.items() if size)


def _expected(footprint: Footprint, config: Config, machine: Machine) -> str:
    device = "GPU" if machine.gpu_memory else "rank"
    budget = f"{config.train.micro_batch_tokens:,}"
    return f"about {format_bytes(footprint.device_bytes)} on each {device}, with up to {budget} tokens in a pass"

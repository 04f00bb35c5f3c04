"""Faults to plant in a rank, as `prepare` for `run_ranks`."""

import os
import signal
import sys
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
import transformers as hf
from transformers.models.bert import modeling_bert

from safetrain.cli import main
from safetrain.commands.preflight import ranks_check, stages
from safetrain.tasks.core.base import BaseTask
from safetrain.training import loop


@dataclass
class RaiseInForward:
    """The faulty ranks raise in their nth forward pass that trains, and leave the time in a file."""

    faulty: tuple
    nth: int
    stamp: os.PathLike

    def __call__(self, rank):
        original, calls = BaseTask.loss_terms, []

        def loss_terms(task, model, batch):
            calls.extend([None] * torch.is_grad_enabled())
            if len(calls) == self.nth and torch.is_grad_enabled():
                self.stamp.write_text(str(time.time()))
                self.inject()
            return original(task, model, batch)

        if rank in self.faulty:
            BaseTask.loss_terms = loss_terms

    def inject(self):
        raise RuntimeError("planted fault")


@dataclass
class SignalInForward(RaiseInForward):
    number: int = signal.SIGKILL

    def inject(self):
        os.kill(os.getpid(), self.number)


class SleepInForward(RaiseInForward):
    def inject(self):
        time.sleep(3600)


class BarrierInForward(RaiseInForward):
    def inject(self):
        dist.barrier()


@dataclass
class WorkInForward(RaiseInForward):
    seconds: float = 6

    def inject(self):
        end = time.monotonic() + self.seconds
        while time.monotonic() < end:
            sum(range(1000))


@dataclass
class OnRank:
    """Calls a module-level function on one rank."""

    faulty: int
    change: object

    def __call__(self, rank):
        if rank == self.faulty:
            self.change()


def move_to_other_node():
    os.chdir("other")


def claim_an_older_torch():
    original = ranks_check.version
    ranks_check.version = lambda name: "1.0" if name == "torch" else original(name)


def change_the_seed():
    original = main.validate
    main.validate = lambda tree: original(tree).updated({"train.seed": 7})


def never_connect():
    dist.init_process_group = lambda *_, **__: time.sleep(3600)


def prepare_slowly():
    original = stages.prepare_rows

    def prepare_rows(*args):
        WorkInForward((), 0, None).inject()
        return original(*args)

    stages.prepare_rows = prepare_rows


@dataclass
class RaiseWhilePeersPrepare:
    stamp: os.PathLike

    def __call__(self, rank):
        def prepare_rows(*_):
            if rank == 0:
                time.sleep(3600)
            self.stamp.write_text(str(time.time()))
            raise RuntimeError("planted fault")

        stages.prepare_rows = prepare_rows


def write_into_layer_outputs(rank):
    layer, encoder = modeling_bert.BertLayer.forward, modeling_bert.BertEncoder.forward

    def in_place(*args, **kwargs):
        output = encoder(*args, **kwargs)
        output.last_hidden_state.mul_(1)
        return output

    modeling_bert.BertLayer.forward = lambda *args, **kwargs: layer(*args, **kwargs).clone()[:]
    modeling_bert.BertEncoder.forward = in_place


@dataclass
class AtStep:
    """`inject` happens on the faulty ranks in the given step of the run itself, and not in the dry run."""

    faulty: tuple
    step: int

    def __call__(self, rank, patch=setattr):
        plain, terms, injected = loop.run_step, BaseTask.loss_terms, []

        def loss_terms(task, model, batch):
            found = terms(task, model, batch)
            return found if injected else injected.append(None) or self.inject(found)

        def run_step(job, strategy, step, *args):
            patch(BaseTask, "loss_terms", loss_terms if step == self.step else terms)
            return plain(job, strategy, step, *args)

        if rank in self.faulty:
            patch(loop, "run_step", run_step)


@dataclass
class SignalAtStep(AtStep):
    numbers: tuple = (signal.SIGKILL,)

    def inject(self, terms):
        for number in self.numbers:
            os.kill(os.getpid(), number)
        return terms


class NanLoss(AtStep):
    def inject(self, terms):
        return {name: term + torch.nan for name, term in terms.items()}


class NanGradient(AtStep):
    def inject(self, terms):
        return {name: term + (term * 0).sqrt() for name, term in terms.items()}


class OutOfMemory(AtStep):
    """In the middle of the backward pass."""

    def inject(self, terms):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        nodes = [terms["labels"].grad_fn]
        while "LayerNorm" not in nodes[0].name():
            nodes += [each for each, _ in nodes.pop(0).next_functions if each]
        nodes[0].register_prehook(fail)
        return terms


def on_file_operations(folder, act):
    """Calls `act` before each operation that changes a file under the folder, until the result is called."""
    busy, folder = [], os.path.abspath(folder)

    def hook(event, args):
        writes = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") or (
            event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        )
        # rmtree names files relative to an open folder.
        if (
            not busy
            and writes
            and (os.path.abspath(str(args[0])).startswith(folder) or (event != "open" and args[-1] not in (-1, None)))
        ):
            busy.append(None)
            act(f"{event} {os.path.basename(str(args[0]))}")
            busy.pop()

    sys.addaudithook(hook)
    return lambda: busy.append(None)


class HangInBackward(AtStep):
    def inject(self, terms):
        terms["labels"].register_hook(lambda _: time.sleep(3600))
        return terms


@dataclass
class SignalAfterStep:
    """For any task: the faulty ranks get the signal as that step ends."""

    faulty: tuple
    step: int
    number: int

    def __call__(self, rank):
        plain = loop.run_step

        def run_step(job, strategy, step, *args):
            result = plain(job, strategy, step, *args)
            if step == self.step and rank in self.faulty:
                os.kill(os.getpid(), self.number)
            return result

        loop.run_step = run_step


def break_generation(rank):
    if rank == 1:
        hf.LlamaForCausalLM.generate = lambda *_, **__: 1 / 0

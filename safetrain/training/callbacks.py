"""Callbacks: how anything outside the loop follows a run. The log, the progress display and the trackers are some."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from safetrain.findings import usage_error
from safetrain.models.custom_code import build_subclass
from safetrain.training.scoring import Evaluation
from safetrain.training.step import StepResult


@dataclass
class Run:
    """What a callback knows of the run. `step` is the last one done, and `config` has every setting by dotted key.

    Under FSDP and ZeRO `model` is sharded, and only a callback that runs on every rank may call it.
    """

    config: Mapping[str, Any]
    folder: Path
    rank: int
    world_size: int
    planned_steps: int
    step: int
    model: nn.Module
    say: Callable[[str], None]
    stop_requested: bool = False

    def request_stop(self) -> None:
        """Ends training on all ranks before another step. The model is scored and exported as usual."""
        self.stop_requested = True


class Callback:
    """Derive from this, override the events that you need, and name the class in `callbacks`."""

    # By default a callback runs on rank 0 alone.
    on_every_rank: ClassVar[bool] = False

    def on_train_begin(self, run: Run) -> None:
        """Is called before the first step, and again before the first step of a resumed run."""

    def on_step_end(self, run: Run, result: StepResult) -> None:
        """Is called after each optimizer step, before that step's checkpoint."""

    def on_evaluate_begin(self, run: Run, split: str) -> None:
        """Is called before the validation or test split is scored."""

    def on_evaluate(self, run: Run, evaluation: Evaluation) -> None:
        """Is called after a split has been scored."""

    def on_train_end(self, run: Run) -> None:
        """Is called once the model has been exported and scored."""

    def close(self) -> None:
        """Is called however the run ends. If a rank has failed, that may be from another thread."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what the callback needs after a resume, as JSON values. Rank 0's goes into each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Is called before `on_train_begin` of a resumed run."""


def build_callbacks(settings: Iterable[str | Mapping[str, Any]]) -> list[Callback]:
    """Builds the user's callbacks, and confirms that their state can be saved."""
    entries = [{"_target_": each} if isinstance(each, str) else each for each in settings]
    callbacks = [build_subclass("callbacks", each, Callback) for each in entries]
    for callback in callbacks:
        _check_events(type(callback))
        try:
            json.dumps(callback.state_dict())
        except TypeError as error:
            message = f"the state of {type(callback).__name__} cannot be saved: {error}"
            raise usage_error(message, "return numbers, text, lists and dicts from state_dict") from None
    return callbacks


def _check_events(kind: type[Callback]) -> None:
    """A misspelt event, or one of `TrainerCallback`, would never be called."""
    events = [name for name in vars(Callback) if name.startswith("on_") and callable(getattr(Callback, name))]
    for name in dir(kind):
        if name.startswith("on_") and callable(getattr(kind, name)) and name not in events:
            raise usage_error(f"{kind.__name__}.{name} would never be called", f"the events are {', '.join(events)}")


class TrainableParameters:
    """The optimizer and the strategy are set up once, so what is trained cannot change during a run."""

    def __init__(self, model: nn.Module) -> None:
        self._flags = [(name, parameter, parameter.requires_grad) for name, parameter in model.named_parameters()]

    def require_unchanged(self) -> None:
        for name, parameter, was_trained in self._flags:
            if parameter.requires_grad != was_trained:
                message = f"{name} was {'frozen' if was_trained else 'unfrozen'} after the optimizer was built"
                raise usage_error(message, "set train.freeze, and train the next stage in a run of its own")


class Callbacks:
    """Sends each event to the callbacks that run on this rank."""

    def __init__(self, run: Run, callbacks: Iterable[Callback]) -> None:
        self.run = run
        self._active: dict[str, Callback] = {}
        seen: list[str] = []
        for callback in callbacks:
            seen.append(type(callback).__qualname__)
            if run.rank == 0 or callback.on_every_rank:
                self._active[f"{seen[-1]}/{seen.count(seen[-1])}"] = callback

    def each(self, event: Callable[[Callback], None]) -> None:
        for callback in self._active.values():
            event(callback)

    def state_dict(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in self._active.items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """A callback that the checkpoint does not know starts afresh."""
        for name, callback in self._active.items():
            if name in states:
                callback.load_state_dict(states[name])

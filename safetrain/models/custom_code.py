"""The user's own classes and functions, which `_target_` names."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import hydra.utils
from transformers import PreTrainedModel

from safetrain.config.schema import ModelConfig
from safetrain.findings import usage_error
from safetrain.findings.text import describe_error

T = TypeVar("T")


def custom_model_class(settings: ModelConfig) -> Any:
    if settings.target is None:
        return None
    found = _imported("model._target_", settings.target)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        fix = (
            "derive it from a transformers model, so that it can be loaded and saved; safetrain.check takes any module"
        )
        raise usage_error(f"model._target_={settings.target} is not a subclass of PreTrainedModel", fix)
    try:
        inspect.signature(found).bind(None, **settings.args)
    except TypeError as error:
        raise usage_error(
            f"{settings.target} cannot be built: {error}", "set its arguments as model.args.NAME"
        ) from None
    return found


def custom_collator(settings: Mapping[str, Any], tokenizer: Any) -> Callable[[list[Any]], Any] | None:
    """A class is built with the other keys, and a function gets them beside the rows. Either may take `tokenizer`."""
    if not settings:
        return None
    name = settings.get("_target_")
    if not isinstance(name, str):
        raise usage_error("collator has settings, and no class or function", "set collator._target_=module.Name")
    found = _imported("collator._target_", name)
    try:
        given = {"tokenizer": tokenizer} if "tokenizer" in inspect.signature(found).parameters else {}
        given |= arguments_of(settings)
        collator: Callable[[list[Any]], Any] = found(**given) if isinstance(found, type) else partial(found, **given)
    except Exception as error:  # The user's constructor may raise anything.
        raise usage_error(
            f"{name} cannot be built: {describe_error(error)}", "check the keys under collator"
        ) from error
    return collator


def import_function(key: str, name: str) -> Any:
    found = _imported(key, name)
    if not callable(found) or isinstance(found, type):
        raise usage_error(f"{key} names {name}, which is not a function", "give module.function")
    return found


def import_subclass(key: str, name: Any, base: type[T]) -> type[T]:
    """Imports the class that the setting `key` names."""
    found = _imported(key, str(name))
    if not (isinstance(found, type) and issubclass(found, base)):
        package = base.__module__.partition(".")[0]
        raise usage_error(
            f"{key}={name} is not a subclass of {base.__name__}", f"derive it from {package}'s {base.__name__}"
        )
    return found


def build_subclass(key: str, settings: Mapping[str, Any], base: type[T]) -> T:
    """Builds the class that `_target_` names, with the other keys as its arguments."""
    if "_target_" not in settings:
        raise usage_error(f"{key} has an entry with no class", "add _target_: module.Class")
    kind = import_subclass(key, settings["_target_"], base)
    try:
        return kind(**arguments_of(settings))
    except Exception as error:  # The user's constructor may raise anything.
        message = f"{settings['_target_']} cannot be built: {describe_error(error)}"
        raise usage_error(message, f"check its keys under {key}") from error


def arguments_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An argument that has a `_target_` of its own is built too."""
    return {key: _built(value) for key, value in settings.items() if key != "_target_"}


def _built(value: Any) -> Any:
    return hydra.utils.instantiate(value, _convert_="all") if isinstance(value, dict) and "_target_" in value else value


def _imported(key: str, name: str) -> Any:
    # Last, so that a datasets.py in the working folder does not take the library's place.
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.append(here)
    try:
        return hydra.utils.get_object(name)
    except Exception as error:  # Importing runs the user's code.
        fix = "write it as module.Name, with the module in the working folder or on PYTHONPATH"
        raise usage_error(
            f"{key}={name} cannot be imported: {describe_error(error.__cause__ or error)}", fix
        ) from error

"""The schema as a flat list of dotted keys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from operator import getitem
from typing import Any, Literal, get_args, get_origin

from safetrain.config.schema import Config, Section
from safetrain.findings import SafetrainError, usage_error
from safetrain.findings.text import nearest

# OmegaConf's spelling of a value that must be given.
REQUIRED = "???"


@dataclass(frozen=True)
class Key:
    name: str
    default: Any
    meaning: str
    choices: tuple[str, ...]
    takes_text: bool
    takes_list: bool


@cache
def keys() -> Mapping[str, Key]:
    return {key.name: key for key in _walk(Config, "")}


def defaults() -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key in keys().values():
        section, _, name = key.name.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = key.default
    return tree


def flattened(config: Config) -> dict[str, Any]:
    tree = config.model_dump()
    return {name: reduce(getitem, name.split("."), tree) for name in keys()}


def unknown_key(name: str) -> SafetrainError:
    # A right name in the wrong section, or in none, is likelier than a far-off spelling.
    last = name.rpartition(".")[2]
    misplaced = [key for key in keys() if key.rpartition(".")[2] == last]
    known = [*keys(), *(key.partition(".")[0] for key in keys())]
    guess = nearest(name, misplaced, cutoff=0) or nearest(name, known)
    fix = f"did you mean {guess}?" if guess else "`safetrain --cfg job` lists every key"
    return usage_error(f"{name} is not a setting", fix)


def _walk(section: type[Section], prefix: str) -> Iterator[Key]:
    for attribute, field in section.model_fields.items():
        name = field.alias or attribute
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _walk(field.annotation, f"{prefix}{name}.")
            continue
        parts = list(_parts(field.annotation))
        yield Key(
            name=prefix + name,
            default=REQUIRED if field.is_required() else field.default,
            meaning=" ".join((field.description or "").split()),
            choices=_choices(field.annotation),
            takes_text=str in parts and dict not in parts,
            takes_list=list in parts,
        )


def _choices(annotation: Any) -> tuple[str, ...]:
    """Returns the names that a key takes, where they are more than a word or two beside another kind of value."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    literals = [get_args(each) for each in get_args(annotation) if get_origin(each) is Literal]
    return next((names for names in literals if len(names) > 2), ())


def _parts(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _parts(argument)

"""Training on from a classifier with other classes: each class keeps its row of the head, by name."""

import copy
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from safetrain.findings import Finding
from safetrain.findings.commands import override
from safetrain.findings.text import counted, listed
from safetrain.models.hub import HfModel
from safetrain.models.mapped import make_writable
from safetrain.models.spec import Head, ModelSpec

_NUMBERED = re.compile(r"(LABEL_)?-?\d+")
_USUAL_INITIALIZER_RANGE = 0.02
_LONGEST_LIST = 30


@dataclass(frozen=True)
class ClassMatch:
    """For each of the run's `names`, `rows` holds its row in the saved head, or None if the class is new."""

    saved: list[str]
    names: list[str]
    rows: list[int | None]
    is_by_position: bool = False

    @classmethod
    def of(cls, spec: ModelSpec, head: Head) -> "ClassMatch | None":
        """Returns None if the checkpoint has no such head, or if the classes are the same."""
        saved = spec.saved_classes(head)
        names = spec.class_names
        if saved is None or saved == names or not spec.has_classes:
            return None
        rows = [_row_of(name, saved) for name in names]
        is_numbered = any(all(map(_NUMBERED.fullmatch, each)) for each in (saved, names))
        if is_numbered and len(saved) == len(names) and all(row is None for row in rows):
            return cls(saved, names, list(range(len(names))), is_by_position=True)
        return cls(saved, names, rows)

    @property
    def keeps_rows(self) -> bool:
        return any(row is not None for row in self.rows)

    def finding(self) -> list[Finding]:
        if self.is_by_position:
            if all(name.startswith("LABEL_") for name in self.saved):
                return []
            pairs = listed((f"{name} = {old}" for name, old in zip(self.names, self.saved, strict=True)), 6)
            message = f"the classes are matched with the model's by position: {pairs}"
            return [Finding("classes-changed", "note", message, "nothing, or order them with data.labels")]
        if not self.keeps_rows:
            message = f"the model's classes ({listed(self.saved, 4)}) are none of these, so its last layer starts again"
            return [Finding("classes-changed", "note", message, "nothing, or name the classes as the model does")]
        added = [name for name, row in zip(self.names, self.rows, strict=True) if row is None]
        dropped = [name for row, name in enumerate(self.saved) if row not in self.rows]
        parts = [f"{counted(len(self.names) - len(added), 'class keeps its', 'classes keep their')} trained weights"]
        parts += [f"new: {listed(added)}"] if added else []
        parts += [f"dropped: {listed(dropped)}"] if dropped else []
        everything = [*self.names, *dropped]
        keeping = override("data.labels", everything) if len(everything) <= _LONGEST_LIST else "list all in data.labels"
        fix = f"nothing, or {keeping} to keep every class" if dropped else ""
        return [Finding("classes-changed", "note", "; ".join(parts), fix)]

    def fill(self, model: HfModel, saved: Mapping[str, Tensor]) -> None:
        for name, old in saved.items():
            pairs = zip(self.names, self.rows, strict=True)
            rows = [_new_row(label, old) if row is None else old[row] for label, row in pairs]
            model.get_parameter(name).data = torch.stack(rows)


def _new_row(label: str, saved: Tensor) -> Tensor:
    """Near the mean of the saved rows, so that the old classes keep their predictions.

    At the mean itself, no hidden state could give the new class the highest logit, and it would be slow to learn.
    """
    mean = saved.mean(dim=0)
    is_bias = saved.dim() == 1
    if is_bias:
        return mean
    # Every rank draws the same row, and a class that is added later draws another.
    generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
    return mean + _USUAL_INITIALIZER_RANGE * torch.randn(mean.shape, generator=generator).to(mean)


def _row_of(name: str, saved: list[str]) -> int | None:
    if name in saved:
        return saved.index(name)
    alike = [row for row, each in enumerate(saved) if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def class_weights(spec: ModelSpec, head: Head) -> list[str]:
    """Names the parameters that have a row for each class: those that grow when a class is added."""
    shapes = []
    for extra in (0, 1):
        config = copy.deepcopy(spec.config)
        config.num_labels += extra
        with torch.device("meta"):
            shapes.append({name: each.shape for name, each in spec.construct(head, config).named_parameters()})
    now, wider = shapes
    return [name for name, shape in now.items() if shape and wider.get(name) == (shape[0] + 1, *shape[1:])]


def start_again(model: HfModel, names: list[str]) -> None:
    spread = getattr(model.config, "initializer_range", _USUAL_INITIALIZER_RANGE)
    for name in names:
        make_writable([model.get_parameter(name)])
        weight = model.get_parameter(name).data
        weight.normal_(std=spread) if weight.dim() > 1 else weight.zero_()

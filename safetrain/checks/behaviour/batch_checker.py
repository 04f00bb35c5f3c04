"""Every batch of somebody else's collator against rules that are learnt by watching their model run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safetrain.checks.behaviour.checked_model import CheckedModel
from safetrain.checks.behaviour.experiments import conventions_of, harmless_row, length_rules
from safetrain.checks.behaviour.failures import Slip, cause_of_failure, is_index_error, slips_of
from safetrain.checks.behaviour.named_batch import NamedBatch
from safetrain.checks.rules.meaning import BetweenZeroAndOne, meaning_rules
from safetrain.checks.rules.ranges import Finite, FitsPositions, HasTokens, InTable, Rule, table_rules
from safetrain.models.calling import loss_of
from safetrain.models.limits import Bound
from safetrain.models.probing.model_copy import ModelCopy, Pass
from safetrain.models.probing.watch import YES_OR_NO_LOSSES

# Collates the row at a place of the batch by itself.
Alone = Callable[[int], Any]


@dataclass
class _Coverage:
    """What has run, for batches with one set of inputs. So many `lookups` are watched each time, for want of a rule."""

    rules: list[Rule] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    lookups: int = 0

    def covers(self, sheet: NamedBatch) -> bool:
        shape = _shape(sheet)
        if not any(all(own <= most for own, most in zip(shape, known, strict=True)) for known in self.shapes):
            return False
        ruled = {rule.column for rule in self.rules if isinstance(rule, InTable)}
        return all(name in ruled or self._range(sheet, name) == self.ranges.get(name) for name in sheet.integers)

    def extend(self, sheet: NamedBatch) -> None:
        self.shapes.append(_shape(sheet))
        self.ranges |= {name: self._range(sheet, name) for name in sheet.integers}

    def _range(self, sheet: NamedBatch, name: str) -> tuple[int, int]:
        values, known = sheet.columns[name].values, self.ranges.get(name, ())
        return min([int(values.min()), *known]), max([int(values.max()), *known])

    def add(self, rules: list[Rule]) -> bool:
        new = [rule for rule in dict.fromkeys(rules) if rule not in self.rules]
        self.rules += new
        return bool(new)


class BatchChecker:
    """The weightless copy runs only for a batch that is larger or wider in range than all before it, or that computes
    an index."""

    def __init__(self, checked: CheckedModel) -> None:
        self.checked, self.conventions = checked, checked.special_ids
        # Why the weightless copy cannot stand in for the model, once that has been seen.
        self.weightless_failure: Exception | None = None
        # Whether the model chose a regression loss by itself, for labels that are integers.
        self.measures_classes = False
        self._coverages: dict[Any, _Coverage] = {}
        self._tolerated: dict[Rule, bool] = {}

    @property
    def rules(self) -> list[Rule]:
        return list(dict.fromkeys(rule for coverage in self._coverages.values() for rule in coverage.rules))

    def inspect(self, sheet: NamedBatch, alone: Alone | None = None) -> list[Slip]:
        """A slip whose row cannot be told from the batch is looked for in each row collated alone."""
        slips = self._inspect(sheet)
        vague = {slip.cause for slip in slips if not slip.is_certain}
        if not vague or alone is None or sheet.count == 1:
            return slips
        found = [
            replace(slip, place=place, is_certain=True)
            for place in range(sheet.count)
            for slip in self._inspect_alone(alone, place)
            if slip.cause in vague
        ]
        return [slip for slip in slips if slip.cause not in {each.cause for each in found}] + found

    def _inspect_alone(self, alone: Alone, place: int) -> list[Slip]:
        try:
            batch = alone(place)
        except Exception:  # A collator may need several rows.
            return []
        return self._inspect(self.checked.sheet(batch, 1))

    def repaired(self, sheet: NamedBatch) -> NamedBatch:
        """The batch with what breaks a known limit cut away or zeroed, so that checking can go on past it."""
        for rule in self._coverage_for(sheet).rules:
            if isinstance(rule, InTable | FitsPositions) and rule.apply(sheet.columns):
                sheet = _repair(sheet, rule, self.checked.config.is_encoder_decoder)
        return sheet

    def _inspect(self, sheet: NamedBatch) -> list[Slip]:
        coverage = self._coverage_for(sheet)
        while True:
            slips = [slip for rule in coverage.rules for slip in slips_of(rule, sheet) if self._holds(rule, sheet)]
            valid, runner = self.repaired(sheet) if slips else sheet, self._runner
            familiar = coverage.covers(valid)
            if runner is None or (familiar and not coverage.lookups):
                return slips
            result = runner.run(valid.batch, valid.positions, coverage.lookups if familiar else None)
            if result.error is None and not familiar:
                coverage.extend(valid)
            if self._learn(coverage, result, valid):
                continue
            if result.error is None:
                return slips
            if not coverage.add([*length_rules(self.checked, runner, valid)]) and not self._needs_real_weights(
                valid, result
            ):
                return slips + self._isolate(runner, valid, result)

    @property
    def _runner(self) -> ModelCopy | None:
        return self.checked.real if self.weightless_failure else self.checked.prober

    def _coverage_for(self, sheet: NamedBatch) -> _Coverage:
        key = tuple((name, each.dim(), each.is_floating_point()) for name, each in sheet.tensors.items())
        if key not in self._coverages:
            self._coverages[key] = self._explore(sheet)
        return self._coverages[key]

    def _explore(self, sheet: NamedBatch) -> _Coverage:
        """A harmless row shows every table first, so that a bad label is not blamed on the decoder that reads it."""
        coverage, runner = _Coverage(), self._runner
        for keep_ids in (False, True) if runner else ():
            assert runner is not None
            probe = harmless_row(sheet, self.checked.config.is_encoder_decoder, keep_ids)
            result = runner.run(probe.batch, probe.positions)
            if result.error is None:
                if not self._coverages:
                    runner.shorten(lambda: runner.run(probe.batch, probe.positions))  # noqa: B023
                    result = runner.run(probe.batch, probe.positions)
                self.conventions = (
                    conventions_of(self.checked, probe, result) if "labels" in probe.tensors else self.conventions
                )
                self._learn(coverage, result, probe)
                break
        lists = [name for name in sheet.integers if sheet.tensors[name].dim() == 2 or name.endswith("_positions")]
        coverage.add([Finite(name) for name, each in sheet.tensors.items() if each.is_floating_point()])
        coverage.add([HasTokens("attention_mask")] if "attention_mask" in lists and "input_ids" in lists else [])
        coverage.add(meaning_rules(lists, self.conventions))
        return coverage

    def _learn(self, coverage: _Coverage, result: Pass, sheet: NamedBatch) -> bool:
        rules: list[Rule] = []
        for nth, lookup in enumerate(result.lookups, start=1):
            if lookup.direct:
                [name] = lookup.sources
                role, bound = self.checked.role_of(name, lookup), Bound(lookup.size, lookup.table, lookup.size)
                known = [
                    each for each in [*coverage.rules, *rules] if isinstance(each, InTable) and each.column == name
                ]
                if all(each.bound.limit > lookup.size for each in known):
                    rules += table_rules(name, bound, role, lookup.ignored)
            elif lookup.sources:
                coverage.lookups = max(coverage.lookups, nth)
        for loss in result.losses:
            if loss.function == "mse_loss" and loss.sources and not loss.targets.is_floating_point():
                self.measures_classes = self.checked.chooses_its_loss
            if loss.function in YES_OR_NO_LOSSES and loss.reduces and loss.finished and len(loss.sources) == 1:
                [name] = loss.sources
                given = sheet.tensors[name]
                if given.numel() == loss.targets.numel() and torch.equal(
                    given.flatten().to(loss.targets), loss.targets.flatten()
                ):
                    rules.append(BetweenZeroAndOne(name))
        return coverage.add(rules)

    def _holds(self, rule: Rule, sheet: NamedBatch) -> bool:
        """NaN may be the user's own mark for a missing label, which their loss leaves out."""
        if isinstance(rule, Finite) and rule not in self._tolerated:
            real = self.checked.real
            loss = loss_of(real.run(self.repaired(sheet).batch).output) if real else None
            self._tolerated[rule] = loss is not None and bool(loss.isfinite())
        return not self._tolerated.get(rule, False)

    def _needs_real_weights(self, sheet: NamedBatch, result: Pass) -> bool:
        """Zero weights on a CPU do not suit every model. The real one then runs, with each index checked first."""
        assert result.error is not None
        if self.weightless_failure or is_index_error(result.error):
            return False
        if (real := self.checked.real) is not None and real.run(sheet.batch).error is None:
            self.weightless_failure, self._coverages = result.error, {}
        elif real is None and not any(coverage.shapes for coverage in self._coverages.values()):
            self.weightless_failure = result.error
        return self.weightless_failure is not None

    def _isolate(self, runner: ModelCopy, sheet: NamedBatch, result: Pass) -> list[Slip]:
        cause, slips = cause_of_failure(result), []
        for place in range(sheet.count if sheet.is_by_rows and sheet.count > 1 else 0):
            own = runner.run(sheet.row(place).batch, sheet.positions)
            if own.error is not None and cause_of_failure(own).code == cause.code:
                slips.append(Slip.of_failure(own, place, is_certain=True))
        return slips or [Slip.of_failure(result, place, sheet.count == 1) for place in range(sheet.count)]


def _shape(sheet: NamedBatch) -> list[int]:
    return [size for each in sheet.tensors.values() for size in each.shape]


def _repair(sheet: NamedBatch, rule: InTable | FitsPositions, has_decoder: bool) -> NamedBatch:
    limit = rule.bound.limit
    if isinstance(rule, FitsPositions):
        names = next((names for names in sheet.sides(has_decoder) if rule.column in names), [])
        return sheet.taking(names, [*np.arange(limit - 1).tolist(), -1])

    def zeroed(name: str, tensor: Tensor) -> Tensor:
        valid = ((tensor >= 0) & (tensor < limit)) | (tensor == (rule.ignored or 0))
        return tensor * valid if name == rule.column else tensor

    return sheet.changed(zeroed)

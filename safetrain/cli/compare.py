"""`safetrain compare RUN RUN...`: whether one run is really better than another."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetrain.cli.arguments import Arguments
from safetrain.config.compose import ConfigFile, compose
from safetrain.config.overrides import exists, typed_keys
from safetrain.config.validate import validate
from safetrain.distributed.outcome import DONE, STOPPED
from safetrain.distributed.world import World
from safetrain.findings import Example, SafetrainError, usage_error
from safetrain.findings.codes import INVALID_CONFIG
from safetrain.findings.report import finite
from safetrain.findings.text import aligned, counted, format_interval, format_score, place_of, printable, shorten
from safetrain.scores.comparison import Comparison, compare
from safetrain.scores.difference import ONE_SEED
from safetrain.scores.stored import ScoredRun

FORMAT = 1
_USAGE = "safetrain compare RUN RUN eval.metric=accuracy"
_KEYS = ("eval.metric", "output_dir")
# Scripts often give these to every command.
_OF_THE_MACHINE = ("device", "nproc", "data.cache_dir")
_ROWS_PRINTED = 5


def run_compare(arguments: Arguments, world: World) -> int:
    names = [word for word in arguments.overrides if "=" not in word or exists(word)]
    if len(names) < 2 or arguments.multirun:
        raise usage_error("compare takes the folders of two runs or more", _USAGE)
    settings = [word for word in arguments.overrides if word not in names]
    typed = typed_keys(settings)
    foreign = sorted(typed - {*_KEYS, *_OF_THE_MACHINE})
    if foreign:
        raise usage_error(f"compare does not take {foreign[0]}", f"it takes {' and '.join(_KEYS)}")
    # Each setting is parsed as in a run, which needs a model and data.
    config = validate(compose(["model=none", "data=none", *settings], ConfigFile()))
    if not world.is_main:
        return DONE
    try:
        runs = list(map(ScoredRun.load, names))
        metric = config.eval.metric if "eval.metric" in typed else runs[0].metric
        split = _shared_split(runs)
        comparisons = [compare(runs[0], run, metric, split) for run in runs]
    except SafetrainError as error:
        if error.report.findings[0].code == INVALID_CONFIG:
            raise
        print(error, file=sys.stderr)
        return STOPPED
    print("\n".join(map(printable, _lines(runs[0], metric, split, comparisons))))
    if config.output_dir is not None:
        _write(Path(config.output_dir).expanduser() / "compare.json", metric, split, comparisons)
    return DONE


def _shared_split(runs: Sequence[ScoredRun]) -> str:
    """The first run's first split whose rows all of the others have scored."""
    keys = [{key for split in run.splits.values() for key in split.keys} for run in runs]
    shared = (name for name, split in runs[0].splits.items() if all(own & set(split.keys) for own in keys))
    return next(shared, next(iter(runs[0].splits)))


def _lines(first: ScoredRun, metric: str, split: str, comparisons: Sequence[Comparison]) -> Iterator[str]:
    scored = first.splits[split]
    direction = "lower" if metric in scored.lower_is_better else "higher"
    yield f"{metric} ({direction} is better) on {counted(scored.rows, f'{split} row')} of {scored.file}"
    table = [("run", metric, "difference", "95% interval", "verdict"), (first.name, format_score(comparisons[0].score))]
    for each in comparisons[1:]:
        found = each.difference
        interval = format_interval(found.interval, signed=True) if found.interval else "unknown"
        table.append((each.run, format_score(each.score), format_score(found.value, True), interval, found.verdict))
    yield from aligned(table)
    for each in comparisons[1:]:
        yield ""
        yield f"{each.run} against {first.name}"
        yield from _details(each)
    yield ""
    yield f"Each run is one seed: {ONE_SEED}."


def _details(comparison: Comparison) -> Iterator[str]:
    for key, (old, new) in comparison.settings.items():
        yield f"  {key}: {old} -> {new}"
    if not comparison.settings:
        yield "  the same settings"
    rows = comparison.rows
    if rows["compared"]:
        yield f"  of {counted(rows['compared'], 'answer')}, {rows['better']:,} got better and {rows['worse']:,} worse"
    for each in rows["examples"][:_ROWS_PRINTED]:
        place = place_of(Example(file=each["file"], line=each["line"], row=each["row"]))
        yield f"  {each['change']:<6}  {place}  {shorten(each['input'])}"
        yield f"          {shorten(each['first'])} -> {shorten(each['given'])}; expected {shorten(each['expected'])}"


def _write(path: Path, metric: str, split: str, comparisons: Sequence[Comparison]) -> None:
    runs = [each.to_dict() for each in comparisons]
    content = {"format": FORMAT, "metric": metric, "split": split, "note": ONE_SEED, "runs": runs}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(finite(content), indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise usage_error(f"{path} cannot be written: {error.strerror}", "choose another output_dir") from None
    print(printable(f"written: {path}"))

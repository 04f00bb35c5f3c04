"""Writing one prediction for each row of the input, in its order."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetrain.commands.preflight.preparation import Prepared
from safetrain.commands.reporting.run_folder import check_writable
from safetrain.commands.reporting.spreadsheet import as_json, write_csv
from safetrain.config.schema import Config
from safetrain.data.columns import find_column
from safetrain.data.locating.locate import Location
from safetrain.data.rows import place_of
from safetrain.data.source import Source
from safetrain.findings import usage_error
from safetrain.tasks.core.base import Outputs, by_record
from safetrain.training.checkpoint.durable import replacing

_OWN_COLUMNS = ("file", "row", "line", "prediction", "score", "reason", "scores", "words", "entities", "start", "end")


def output_path(config: Config, location: Location) -> Path:
    path = Path(config.predict.output or Path(config.output_dir or "") / "predictions.jsonl").expanduser()
    if path.is_dir() or path.resolve() in {each.resolve() for each in (*location.files, location.path)}:
        raise usage_error(f"{path} is a folder or the input itself", "set predict.output to another file")
    check_writable(path.parent, "predict.output")
    return path


def kept_columns(config: Config, source: Source) -> dict[str, str]:
    """The input's columns by the names that they get; one that a prediction has too gets `input.` before it."""
    columns = [find_column(source, "predict.keep", name) for name in config.predict.keep]
    return {f"input.{column}" if column in _OWN_COLUMNS else column: column for column in columns}


def predictions(prepared: Prepared, outputs: Outputs, kept: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    rows = prepared.main
    answered = by_record(rows, outputs)
    reasons: dict[int, str] = {}
    for violation in prepared.left_out:
        for nth, record in enumerate(violation.records.tolist()):
            detail = violation.explain(nth).detail or violation.cause.one
            reasons.setdefault(record, f"{violation.cause.code}: {detail}")
    for chunk in rows.source.read():
        carried = {name: chunk.cells(column) for name, column in kept.items()}
        for nth, row in enumerate(chunk.rows):
            file = chunk.files[nth] if chunk.files else 0
            place = place_of(file, row)
            origin = {"file": rows.source.file_of(file), "row": row, "line": chunk.lines[nth] if chunk.lines else None}
            if place in reasons:
                answer = {"prediction": None, "score": None, "reason": reasons[place]}
            else:
                answer = prepared.task.prediction(rows, answered[place])
            yield origin | answer | {name: cells[nth] for name, cells in carried.items()}


def write_predictions(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as stream:
        if path.suffix.lower() == ".csv":
            rows = list(lines)
            write_csv(stream, list(dict.fromkeys([*_OWN_COLUMNS[:6], *(name for row in rows for name in row)])), rows)
        else:
            stream.writelines(as_json(line) + "\n" for line in lines)

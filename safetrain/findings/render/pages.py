"""report.html and sweep.html: one file each, with no script and nothing to fetch."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from safetrain import __version__
from safetrain.findings.render import charts
from safetrain.findings.render.confusion import matrix_of
from safetrain.findings.report import Report
from safetrain.findings.text import format_interval, format_score, place_of, printable

Log = Sequence[Mapping[str, Any]]

_VERDICTS = {
    "checked": "No errors found",
    "refused": "Refused before step 1",
    "finished": "Finished",
    "failed": "Failed",
    "interrupted": "Interrupted",
}
_TRIALS_DRAWN = 8


def read_log(path: Path) -> list[dict[str, Any]]:
    """metrics.jsonl, whose last line a kill may have left half written."""
    lines = []
    for text in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(text))
    return lines


def report_page(report: Report, log: Log, title: str) -> str:
    steps = [line for line in log if "split" not in line]
    scored = [line for line in log if line.get("split") == "validation"]
    drawn: dict[str, dict[str, charts.Points]] = {
        "Loss": {"training": _points(steps, "loss"), "validation": _points(scored, "loss")},
        "Gradient norm, before clipping": {"norm": _points(steps, "grad_norm")},
        "Learning rate": {"rate": _points(steps, "lr")},
        "Tokens a second": {
            "rate": [(line["step"], line["tokens"] / max(line["seconds"], 1e-9)) for line in steps if "tokens" in line]
        },
    }
    limits = {"tokens": report.limits.get("max_length"), "target tokens": report.limits.get("max_target_length")}
    counts = report.label_counts
    return _template("report").render(
        title=title,
        report=report,
        verdict=_VERDICTS[report.status],
        findings=sorted(report.findings, key=lambda each: ("error", "warning", "note").index(each.severity)),
        matrix=matrix_of(report.confusion) if report.confusion else None,
        curves={name: url for name, series in drawn.items() if (url := charts.curves(series))},
        histograms=[
            (side, limits[side], charts.histogram(each["edges"], each["counts"], limits[side]))
            for side, each in report.lengths.items()
            if each["counts"]
        ],
        labels=sorted(
            {name for each in counts.values() for name in each},
            key=lambda name: ([-each.get(name, 0) for each in counts.values()], name),
        ),
        example=[part.partition("⟧") for part in f"⟧{report.example}".split("⟦")] if report.example else [],
    )


def sweep_page(sweep: Mapping[str, Any], folder: Path) -> str:
    """`sweep` is what sweep.json holds."""
    trials = sweep["trials"]
    logs = {
        f"trial {each['trial']}": read_log(Path(each["output_dir"]) / "metrics.jsonl")
        for each in trials[:_TRIALS_DRAWN]
    }
    training = {name: _points([line for line in log if "split" not in line], "loss") for name, log in logs.items()}
    scored = {
        name: _points([line for line in log if line.get("split") == "validation"], sweep["metric"])
        for name, log in logs.items()
    }
    shared = set.intersection(*(set(each["overrides"]) for each in trials))
    pages = {each["trial"]: Path(each["output_dir"]) / "report.html" for each in trials}
    return _template("sweep").render(
        title=folder.name,
        sweep={"settings": [], "summary": [], **sweep},
        shared=[each for each in trials[0]["overrides"] if each in shared],
        names=list(
            dict.fromkeys(
                name for each in trials for name in each["metrics"].get("validation", each["metrics"].get("test", {}))
            )
        ),
        links={
            trial: page.relative_to(folder).as_posix()
            for trial, page in pages.items()
            if page.exists() and page.is_relative_to(folder)
        },
        curves={
            name: url
            for name, series in (("Training loss", training), (f"Validation {sweep['metric']}", scored))
            if (url := charts.curves(series))
        },
    )


def _points(lines: Log, key: str) -> charts.Points:
    return [(line["step"], line.get(key)) for line in lines]


@cache
def _template(name: str) -> jinja2.Template:
    def as_text(value: Any) -> Any:
        return "\n".join(map(printable, value.split("\n"))) if type(value) is str else "" if value is None else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("safetrain.findings.render", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=as_text,
        trim_blocks=True,
    )
    environment.globals |= {"version": __version__, "place_of": place_of}
    environment.filters |= {
        "count": "{:,}".format,
        "score": lambda value, signed=False: "" if value is None else format_score(value, signed),
        "interval": format_interval,
    }
    return environment.get_template(f"{name}.html")

"""Whole runs against Trainer and TRL at their fastest settings, from the command to the export.

python -m benchmarks.speed DATA_FOLDER [--device cuda] [--seeds 3] [--only classification ...]

The sides take turns. A figure is the median ratio over the seeds, with its range.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from benchmarks.whole_runs.commands import Commands
from benchmarks.whole_runs.workloads import WORKLOADS
from safetrain.scores.difference import difference

# What the project aims at.
TARGETS = {
    "classification": "1.6x",
    "masked": "2.2x",
    "completion": "1.5x",
    "chat": "1.5x, at 0.7x the memory",
    "two_ranks": "1.5x",
    "start_up": "at most 1.1x as long",
}
COLUMNS = (
    "Workload",
    "Target",
    "The peer's fastest setting",
    "Whole run, times as fast",
    "Seconds, ours and the peer's",
    "A step, times as fast",
    "Our peak memory, to the peer's",
    "Score, ours and the peer's",
    "Difference, with its 95% interval",
)
# Each of the peer's settings is timed on one in so many steps of the epoch.
SAMPLING_STRIDE = 9
START_UP_REPEATS = 5


def ratio(above, below):
    each = [first / second for first, second in zip(above, below, strict=True)]
    return f"{median(each):.2f}x ({min(each):.2f} to {max(each):.2f})"


def fastest_setting(commands):
    costs = {name: commands.seconds_a_token(name, SAMPLING_STRIDE) for name in commands.work.peer_settings}
    print({name: f"{1000 * cost:.3f} ms a token" for name, cost in costs.items()}, file=sys.stderr)
    return min(costs, key=costs.get)


def whole_runs(commands, seeds):
    setting = fastest_setting(commands)
    timings = {"ours": [], "peer": []}
    scores = {"ours": [], "peer": []}
    for seed in range(seeds):
        for side, processes in {"ours": commands.ours(seed), "peer": commands.peer(seed, setting)}.items():
            timings[side].append(commands.time_whole(processes))
            scores[side].append(commands.score_export())
            print(side, timings[side][-1], scores[side][-1].value, file=sys.stderr)
    whole, step, peak = (
        {side: [getattr(each, name) for each in own] for side, own in timings.items()}
        for name in ("whole", "step", "peak")
    )
    metric = commands.work.metric
    gap = difference(scores["ours"], scores["peer"], lower_is_better=metric == "loss")
    means = " and ".join(f"{fmean(each.value for each in own):.3f}" for own in scores.values())
    return [
        setting,
        ratio(whole["peer"], whole["ours"]),
        " and ".join(f"{median(own):.0f}" for own in whole.values()),
        ratio(step["peer"], step["ours"]),
        ratio(peak["ours"], peak["peer"]) if commands.device == "cpu" else "",
        f"{metric} {means}",
        f"{gap.value:+.3f} ({gap.interval[0]:+.3f} to {gap.interval[1]:+.3f})",
    ]


def start_up(commands):
    """The first turn warms the caches."""
    sides = (commands.ours(0), commands.peer(0, "its defaults"))
    turns = [[commands.time_to_step_1(each) for each in sides] for _ in range(1 + START_UP_REPEATS)]
    ours, peer = zip(*turns[1:], strict=True)
    return ["its defaults", f"{ratio(ours, peer)} as long", f"{median(ours):.1f} and {median(peer):.1f}", *[""] * 4]


def say(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    args = parser.parse_args()
    say(COLUMNS)
    say(["---"] * len(COLUMNS))
    for part in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            work = WORKLOADS["classification" if part == "start_up" else part]
            both = Commands(work, work.write(args.data, Path(scratch)), Path(scratch, "sides"), args.device)
            say([part, TARGETS[part], *(start_up(both) if part == "start_up" else whole_runs(both, args.seeds))])

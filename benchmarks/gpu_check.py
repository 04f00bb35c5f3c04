"""`make gpu-check`: the tests and benchmarks that need a real GPU, with their results in one file.

python -m benchmarks.gpu_check [PART ...] [--output gpu-check.json]
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import gpu_speed

ROOT = Path(__file__).parents[1]
SECONDS_A_PART = 470
TESTS = {
    "ddp-tests": ["tests/gpu/test_strategies.py", "-k", "not zero and not loss_scale and not fsdp"],
    "fsdp-tests": ["tests/gpu/test_strategies.py", "-k", "fsdp"],
    "zero-tests": ["tests/gpu/test_strategies.py", "-k", "zero or loss_scale"],
    "task-tests": ["tests/gpu/test_tasks.py"],
    "other-tests": ["tests", "--ignore", "tests/gpu/test_strategies.py", "--ignore", "tests/gpu/test_tasks.py"],
}
PARTS = [*TESTS, *gpu_speed.PARTS]


def run(*arguments, **variables):
    """Returns the exit status, or None if time ran out, and what was printed on each stream."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **pipes) as process:
        try:
            out, errors = process.communicate(timeout=SECONDS_A_PART)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            return None, *process.communicate()
    return process.returncode, out, errors


def run_tests(selection):
    # Each test starts two ranks, whose imports take most of its time.
    workers = min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder) / "junit.xml"
        options = ["-q", "-m", "gpu", "--numprocesses", str(workers), "--junitxml", str(record)]
        status, out, errors = run("-m", "pytest", *options, *selection, OMP_NUM_THREADS="1")
        if not record.exists():
            return {"ok": False, "timed_out": status is None, "output": (out + errors)[-4000:]}
        cases = ElementTree.parse(record).findall(".//testcase")
    failed = {
        case.get("name"): each.text[-4000:] for case in cases for each in case if each.tag in ("failure", "error")
    }
    skipped = [case.get("name") for case in cases if case.find("skipped") is not None]
    return {"ok": status == 0, "passed": len(cases) - len(failed) - len(skipped), "skipped": skipped, "failed": failed}


def run_benchmark(part, tiny):
    status, out, errors = run("-m", "benchmarks.gpu_speed", part, *["--tiny"] * tiny)
    if status != 0:
        return {"ok": False, "timed_out": status is None, "output": (out + errors)[-4000:]}
    return {"ok": True, "tiny": tiny, "figures": json.loads(out.splitlines()[-1])}


def describe_machine():
    return {
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "cuda": torch.version.cuda,
        **{name: version(name) for name in ("torch", "transformers", "accelerate", "deepspeed")},
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--tiny", action="store_true", help="only show that the benchmarks run")
    args = parser.parse_args()
    unknown = set(args.parts) - set(PARTS)
    if unknown:
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; `make test` runs the same tests on simulated ones")

    machine = describe_machine()
    earlier = json.loads(args.output.read_text()) if args.output.exists() else {}
    parts = earlier["parts"] if earlier.get("machine") == machine else {}
    chosen = args.parts or PARTS
    for name in chosen:
        started = time.monotonic()
        result = run_tests(TESTS[name]) if name in TESTS else run_benchmark(name, args.tiny)
        parts[name] = result | {"seconds": round(time.monotonic() - started)}
        args.output.write_text(json.dumps({"machine": machine, "parts": parts}, indent=2) + "\n")
        print(f"{name}: {'passed' if result['ok'] else 'FAILED'} in {parts[name]['seconds']} s", flush=True)
    print(f"results: {args.output}")
    return 0 if all(parts[name]["ok"] for name in chosen) else 1


if __name__ == "__main__":
    sys.exit(main())

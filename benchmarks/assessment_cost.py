"""The share of a default classification run that intervals, baselines and the review of mistakes take.

python -m benchmarks.assessment_cost SETTINGS...

Both times are from one run in this process, and the whole includes the imports.
"""

import sys
import tempfile
import time
from contextlib import redirect_stdout
from unittest import mock

STARTED = time.perf_counter()


def measure(settings):
    from safetrain.cli.main import main
    from safetrain.commands import train

    assess = train._assess
    seconds = []

    def timed(*arguments):
        started = time.perf_counter()
        assess(*arguments)
        seconds.append(time.perf_counter() - started)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(train, "_assess", timed),
        redirect_stdout(sys.stderr),
    ):
        assert main([*settings, "nproc=1", f"output_dir={folder}"]) == 0
    whole = time.perf_counter() - STARTED
    print(f"{seconds[0]:.2f} s of {whole:.0f} s: {seconds[0] / whole:.2%}")


if __name__ == "__main__":
    measure(sys.argv[1:])

import signal

import psutil
import pytest

from tests.support import rows
from tests.support.outcome import Outcome
from tests.support.programs import SAFETRAIN, finish, started, wait_for_steps

pytestmark = pytest.mark.slow


@pytest.fixture
def job(bert, reviews):
    return [f"model={bert}", f"data={reviews}", "device=cpu"]


def test_nproc_keeps_the_exit_status_of_a_refusal(arguments, job, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [*rows.tokenised(20), {"input_ids": [99], "labels": 0}])
    argv, folder = arguments([*job, f"data={data}", "nproc=2"])

    outcome = Outcome(*finish([*SAFETRAIN, *argv]), folder)

    outcome.refused("token-id-out-of-range")
    assert outcome.output.count("error[") == 1


@pytest.mark.parametrize(("nproc", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_ends_the_run_with_a_report(arguments, job, nproc, number):
    argv, folder = arguments([*job, f"nproc={nproc}", "train.epochs=100000"])

    with started([*SAFETRAIN, *argv]) as process:
        ranks = wait_for_steps(process, folder)
        listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN}
        process.send_signal(number)
        output = process.communicate(timeout=30)[0]

    assert Outcome(process.returncode, output, folder).expect(128 + number).report["status"] == "interrupted"
    assert not any(rank.is_running() for rank in ranks)
    assert listening == (set() if nproc == 1 else {"127.0.0.1"})

"""When one rank fails, all stop soon, and the finding is printed once and names the rank."""

import time

import pytest

from tests.support import rows
from tests.support.faults import RaiseInForward, RaiseWhilePeersPrepare

pytestmark = pytest.mark.slow

# Far below the half hour that a collective would wait, and far above what stopping takes.
PROMPTLY = 15


@pytest.mark.parametrize("faulty", [(0,), (1,), (0, 1)])
def test_a_failure_in_the_dry_run_stops_a_peer_inside_its_all_reduce(on_ranks, bert, reviews, tmp_path, faulty):
    fault = RaiseInForward(faulty, nth=2, stamp=tmp_path / "stamp")

    outcome = on_ranks(f"model={bert}", f"data={reviews}", "device=cpu", prepare=fault)

    assert time.time() - float(fault.stamp.read_text()) < PROMPTLY
    assert outcome.refused("rank-failed")["ranks"] == list(faulty)
    assert [rank["rank"] for rank in outcome.report["ranks"] if rank["dry_run"] == "failed"] == list(faulty)
    assert outcome.output.count("planted fault") == 1
    assert ("(on ranks 0, 1)" if len(faulty) == 2 else f"(on rank {faulty[0]})") in outcome.output


def test_a_failure_in_mid_run_stops_every_rank(on_ranks, bert, reviews, tmp_path):
    fault = RaiseInForward((1,), nth=6, stamp=tmp_path / "stamp")

    outcome = on_ranks(f"model={bert}", f"data={reviews}", "train.epochs=50", "device=cpu", prepare=fault).expect(1)

    assert time.time() - float(fault.stamp.read_text()) < PROMPTLY
    assert outcome.finding("rank-failed")["ranks"] == [1]
    assert (outcome.report["status"], len(outcome.steps)) == ("failed", 3)
    assert outcome.output.count("error[") == 1


def test_a_failure_does_not_wait_for_a_peers_long_preparation(on_ranks, bert, reviews, tmp_path):
    fault = RaiseWhilePeersPrepare(tmp_path / "stamp")

    outcome = on_ranks(f"model={bert}", f"data={reviews}", "device=cpu", prepare=fault).expect(1)

    assert time.time() - float(fault.stamp.read_text()) < PROMPTLY
    assert outcome.finding("rank-failed")["ranks"] == [1]


def test_a_bad_row_is_told_once_and_blames_no_rank(on_ranks, bert, tmp_path):
    data = rows.tokenised(200)
    data[77]["input_ids"][1] = 999

    outcome = on_ranks(f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}", "device=cpu")

    assert outcome.refused("token-id-out-of-range")["ranks"] == []
    assert outcome.output.count("a.jsonl:78") == 1


def test_a_wrong_setting_found_late_is_status_2_on_every_rank(on_ranks, bert, reviews):
    outcome = on_ranks(f"model={bert}", f"data={reviews}", "model.config.hiden_size=8", "device=cpu").expect(2)

    assert outcome.output.count("did you mean model.config.hidden_size?") == 1
    assert not outcome.folder.exists()

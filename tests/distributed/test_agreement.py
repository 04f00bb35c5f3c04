"""What the ranks confirm between them before step 1."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from safetrain.distributed.comparison import disagreements
from tests.support import faults

OTHER_NODE = faults.OnRank(1, faults.move_to_other_node)


@pytest.fixture
def two_nodes(bert, reviews, tmp_path):
    """A command of relative paths, and a second working folder with the same files."""
    (tmp_path / "other").mkdir()
    shutil.copy(reviews, tmp_path / "other")
    for node in (tmp_path, tmp_path / "other"):
        shutil.copytree(bert, node / "bert")
    return ["model=bert", "data=reviews.csv", "device=cpu", "data.cache_dir=cache", "output_dir=out"]


def test_the_minority_is_named():
    [finding] = disagreements([{"seed": "1"}, {"seed": "0"}, {"seed": "0"}])

    assert (finding.ranks, finding.why) == ((0,), "seed is 1 on rank 0 and 0 on rank 1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("difference", "prepare"),
    [
        ("train.seed", faults.OnRank(1, faults.change_the_seed)),
        ("the version of torch", faults.OnRank(1, faults.claim_an_older_torch)),
        ("the train data", OTHER_NODE),
        ("the model's weights", OTHER_NODE),
    ],
)
def test_ranks_that_differ_are_refused(on_ranks, two_nodes, tmp_path, difference, prepare):
    if difference == "the train data":
        (tmp_path / "other" / "reviews.csv").write_text((tmp_path / "reviews.csv").read_text() + "w1,ham\n")
    elif difference == "the model's weights":
        path = tmp_path / "other" / "bert" / "model.safetensors"
        save_file({name: 2 * weight for name, weight in load_file(path).items()}, path)

    finding = on_ranks(*two_nodes, prepare=prepare).refused("ranks-disagree")

    assert (finding["message"], finding["ranks"]) == (f"the ranks differ in {difference}", [1])


@pytest.mark.slow
def test_a_collective_that_never_finishes_is_refused(on_ranks, two_nodes):
    outcome = on_ranks(*two_nodes, "checks.stall_seconds=3", prepare=faults.OnRank(1, faults.never_connect))

    assert outcome.refused("collective-failed")["ranks"] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero1"])
def test_sharding_without_shared_storage_is_refused(on_ranks, two_nodes, strategy):
    outcome = on_ranks(*two_nodes, f"strategy={strategy}", prepare=OTHER_NODE)

    assert outcome.refused("storage-not-shared")["ranks"] == [1]
    on_ranks(*two_nodes, *outcome.pasted("storage-not-shared"), prepare=OTHER_NODE).expect(0)

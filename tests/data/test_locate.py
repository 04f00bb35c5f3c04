from pathlib import Path

import datasets
import huggingface_hub
import pytest

from safetrain.config.schema import DataConfig
from safetrain.data.locating.locate import locate, locate_for
from safetrain.data.readers.formats import open_source
from safetrain.data.readers.options import ReadingOptions
from safetrain.findings import SafetrainError
from tests.support import rows

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/part-*}
  - {split: held, path: en/other.csv}
- config_name: de
  data_files: de/*.csv
---
"""


def make(*names, root="set"):
    for name in names:
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"text,label\n{name},NA\n")


def found(path="set", **settings):
    places = locate(DataConfig(path=path, **settings))
    return {split: [file.as_posix().rpartition("set/")[2] for file in place.files] for split, place in places.items()}


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train.csv"], "validation": ["dev.csv"], "test": ["test.csv"]},
        {"train": ["wnut17train.csv"], "validation": ["MyTrial.csv"]},
        {"train": ["data/train-00000-of-00002.csv", "data/train-00001-of-00002.csv"], "test": ["data/test-0.csv"]},
        {"train": ["train/1.csv", "train/2.csv"], "validation": ["val/1.csv"]},
        {"train": ["contest.csv"]},
    ],
)
def test_a_folders_files_are_found_by_their_names(splits):
    make("README.md", "LICENSE", ".hidden/train.csv", *(name for names in splits.values() for name in names))

    assert found() == splits


def test_files_that_are_no_shards_are_not_joined_unasked():
    make("train.csv", "train_old.csv")

    with pytest.raises(SafetrainError, match=r"data=set/train.csv, or data=set/train_old.csv"):
        found()
    assert found("set/train*") == {"train": ["train.csv", "train_old.csv"]}


def test_a_saved_folder_brings_its_splits_and_test_never_becomes_validation():
    part = datasets.Dataset.from_list(rows.labelled(3))
    datasets.DatasetDict(train=part, test=part).save_to_disk("set")

    assert found() == {"train": ["train"], "test": ["test"]}
    assert found(validation="test") == {"train": ["train"], "validation": ["test"]}
    assert locate_for("eval", DataConfig(path="set"))["test"].path == Path("set/test")


def test_a_card_names_subsets_and_splits():
    make("en/part-1.csv", "en/part-2.csv", "en/other.csv", "de/a.csv")
    Path("set/README.md").write_text(CARD)

    with pytest.raises(SafetrainError, match=r"data.subset=en, or data.subset=de"):
        found()
    assert found(subset="de") == {"train": ["de/a.csv"]}
    assert found(subset="en", validation="held") == {
        "train": ["en/part-1.csv", "en/part-2.csv"],
        "validation": ["en/other.csv"],
    }


def test_a_hub_set_fetches_only_the_files_in_use(monkeypatch):
    fetched = []

    def snapshot_download(name, repo_type, revision, allow_patterns):
        assert (name, repo_type) == ("some/reviews", "dataset")
        make(*allow_patterns)
        Path("set/README.md").write_text(CARD)
        fetched.extend(allow_patterns)
        return "set"

    names = ["README.md", "en/part-1.csv", "en/other.csv", "de/a.csv"]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)

    assert found("some/reviews", subset="en", split="held") == {"train": ["en/other.csv"]}
    assert fetched == ["README.md", "en/other.csv"]


def test_a_row_of_a_glob_names_its_own_file(safetrain, bert, tmp_path):
    for number in (1, 2):
        rows.write_csv(tmp_path / f"part{number}.csv", rows.labelled(20, seed=number))
    with (tmp_path / "part2.csv").open("a") as stream:
        stream.write("w1,ham,extra\n")

    [example] = safetrain(f"model={bert}", "data=part*.csv").refused("malformed-row")["examples"]

    assert (example["file"], example["line"], example["row"]) == ("part2.csv", 22, 20)


def test_tables_with_other_columns_are_not_joined():
    make("1.csv")
    Path("set/2.csv").write_text("sentence,label\na,b\n")
    data = DataConfig(path="set")

    with pytest.raises(SafetrainError, match=r"2.csv has other columns"):
        open_source(locate(data)["train"], ReadingOptions())

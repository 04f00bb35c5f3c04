import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import transformers as hf

from tests.support import jobs, models, rows

pytestmark = pytest.mark.slow


def test_folders_tables_bytes_and_names_give_the_same_rows(prepared, vit):
    files = sorted(Path(jobs.images(6)).rglob("*.png"))
    Path("flat").mkdir()
    for file in files:
        shutil.copy(file, f"flat/{file.parent.name}_{file.name}")
    rows.write_csv(
        Path("flat.csv"), [{"file": f"flat/{f.parent.name}_{f.name}", "label": f.parent.name} for f in files]
    )
    embedded = [{"image": {"bytes": f.read_bytes(), "path": f.name}, "label": f.parent.name} for f in files]
    pq.write_table(pa.Table.from_pylist(embedded), "a.parquet")

    batches = []
    for data in (
        ["data=pictures"],
        ["data=flat.csv"],
        ["data=a.parquet"],
        ["data=flat", "data.label_pattern=^([a-z]+)_"],
    ):
        task, train = prepared(f"model={vit}", *data)
        batches.append(task.collate(train, np.arange(6), (0, 1)).inputs)
        assert (task.name, task.labels) == ("image_classification", ["dark", "light"])

    assert all(batch[name].equal(batches[0][name]) for batch in batches for name in ("pixel_values", "labels"))


def test_split_folders_are_found_and_a_class_may_be_called_train(safetrain, vit):
    for split in ("train", "val"):
        jobs.images(4, f"set/{split}")
    jobs.images(4, "vehicles")
    Path("vehicles/dark").rename("vehicles/train")

    assert list(safetrain("prepare", f"model={vit}", "data=set").report["splits"]) == ["train", "validation"]
    assert safetrain("prepare", f"model={vit}", "data=vehicles").report["labels"] == ["light", "train"]


@pytest.mark.parametrize(("fixture", "make"), [("vit", jobs.images), ("wav2vec2", jobs.audio_clips)])
def test_a_damaged_file_is_named_even_after_a_clean_scan(safetrain, request, fixture, make):
    command = ["prepare", f"model={request.getfixturevalue(fixture)}", f"data={make(20)}"]
    safetrain(*command).expect(0)
    damaged = next(Path().rglob("07.*"))
    damaged.write_bytes(damaged.read_bytes()[:30].ljust(damaged.stat().st_size, b"\0"))

    outcome = safetrain(*command)

    assert [example["file"] for example in outcome.refused("unreadable-media")["examples"]] == [str(damaged)]
    safetrain(*command, *outcome.pasted("unreadable-media")).expect(0)


def test_a_missing_file_is_named_by_its_line(safetrain, vit):
    table = [{"path": str(file), "label": file.parent.name} for file in Path(jobs.images(4)).rglob("*.png")]
    path = rows.write_csv(Path("a.csv"), [*table, {"path": "absent.png", "label": "dark"}])

    [example] = safetrain(f"model={vit}", f"data={path}").refused("unreadable-media")["examples"]

    assert (example["line"], example["detail"]) == (6, "absent.png does not exist")


def test_audio_clips_are_resampled_to_the_models_rate(prepared, wav2vec2):
    def first(rate):
        task, train = prepared(f"model={wav2vec2}", f"data={jobs.audio_clips(2, str(rate), rate)}")
        return task.example(train, 0, ())["input_values"]

    assert first(8000)[100:-100] == pytest.approx(first(16000)[100:-100], abs=0.02)


def test_a_clip_too_short_to_mask_trains_and_a_long_one_is_cut(safetrain, tmp_path):
    config = models.wav2vec2_config(mask_time_prob=0.1, mask_time_length=10)
    folder = models.save(tmp_path / "own", hf.Wav2Vec2Model, config, hf.Wav2Vec2FeatureExtractor())
    jobs.audio_clips(6)
    soundfile.write("sounds/low/short.wav", np.ones((200, 2)) / 2, 16000)
    command = [
        f"model={folder}",
        "data=sounds",
        "data.validation_fraction=0",
        "data.max_seconds=0.13",
        "train.epochs=1",
    ]

    outcome, again = safetrain(*command).expect(0), safetrain(*command)

    assert outcome.finding("rows-truncated")["count"] == 2
    assert outcome.steps[0]["loss"] == again.steps[0]["loss"]


def test_batch_normalisation_is_flagged_when_split_and_stays_when_frozen(safetrain, vit, tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    folder = models.save(tmp_path / "own", hf.ResNetModel, config, hf.AutoImageProcessor.from_pretrained(vit))
    command = [f"model={folder}", f"data={jobs.images(8)}", "train.micro_batch_tokens=4", "train.epochs=1"]

    frozen = safetrain(*command, "adapter=head").expect(0)

    assert (safetrain(*command).expect(0).codes, frozen.codes) == (["batch-dependent-loss"], [])
    assert not any(weight.any() for name, weight in frozen.weights.items() if name.endswith("running_mean"))

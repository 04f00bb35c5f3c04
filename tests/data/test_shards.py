"""The cache works shard by shard, and no result depends on where the shards end."""

import json
import multiprocessing
import os
import tracemalloc
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

from safetrain.checks.rules.ranges import InTable
from safetrain.data import load
from safetrain.data.cache import Cache, Recipe
from safetrain.data.locating.locate import Location
from safetrain.data.readers import encoding
from safetrain.findings import SafetrainError
from safetrain.tasks.preprocessing.tokenise import TextEncoding
from tests.support import models, rows, shards
from tests.support.jobs import JOBS

slow = pytest.mark.slow


@pytest.fixture
def small_shards(monkeypatch):
    shards.shrink(patch=monkeypatch.setattr)


@pytest.fixture
def calls(monkeypatch):
    """Lists the arguments of each call of a function in this process."""

    def watch(owner, name):
        original = getattr(owner, name)
        seen = []

        def recording(*arguments):
            seen.append(arguments)
            return original(*arguments)

        monkeypatch.setattr(owner, name, recording)
        return seen

    return watch


def write_parts(count, size=10):
    Path("set").mkdir(exist_ok=True)
    tables = [rows.labelled(size, seed=number) for number in range(count)]
    return [rows.write_csv(Path(f"set/part-{number}.csv"), table) for number, table in enumerate(tables)]


def contents(splits):
    return {name: [row for chunk in split.chunks() for row in chunk.to_pylist()] for name, split in splits.items()}


def numbers(*values):
    return [pa.record_batch({"a": [value]}) for value in values]


def flip_a_bit_unseen(entry, batch):
    """As a disk would, which leaves the file's times as they were."""
    stat = entry.path.stat()
    content = bytearray(entry.path.read_bytes())
    message = entry.messages[1 + batch]
    content[message.start + message.size - 8] ^= 1
    entry.path.write_bytes(content)
    os.utime(entry.path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_every_task_gets_the_same_rows_from_many_shards_as_from_one(prepared_splits, request, monkeypatch, name):
    job = JOBS[name]
    settings = [f"model={request.getfixturevalue(job.fixture)}", f"data={job.write()[0]}"]
    settings += [f"task={name.partition('-')[0]}", *job.settings]
    if name == "reranking":
        # Negatives are mined within a record batch, so only the number of shards may differ.
        monkeypatch.setattr(shards.source, "CHUNK_ROWS", shards.BATCH_ROWS)
    whole = contents(prepared_splits(*settings))
    shards.shrink(patch=monkeypatch.setattr)

    for _ in ("cold", "warm"):
        assert contents(prepared_splits(*settings, "data.cache_dir=small", "data.workers=1")) == whole
    assert list(whole) == ["train", "validation"]


def test_running_text_loses_no_token_and_no_blank_line_at_the_end_of_a_shard(prepared, llama, small_shards):
    text = "".join(f"line {number}" + "\n" * (1 + number % 3) for number in range(40))
    Path("book.txt").write_text(text)

    _, blocks = prepared(f"model={llama}", "data=book.txt", "data.block_size=16", "data.workers=1")

    assert "".join(models.letters_of(ids[1:]) for ids in blocks.cells("input_ids")) == text


def test_a_bad_row_in_a_late_shard_is_named_from_a_cold_and_a_warm_cache(safetrain, bert, small_shards):
    for number in range(3):
        table = rows.tokenised(30, seed=number)
        table[27]["input_ids"][1] = 999 if number == 2 else 9
        rows.write_jsonl(Path(f"part-{number}.jsonl"), table)

    for _ in ("cold", "warm"):
        outcome = safetrain("prepare", f"model={bert}", "data=part-*.jsonl", "data.workers=1")
        [example] = outcome.refused("token-id-out-of-range")["examples"]
        assert (example["file"], example["line"], example["row"]) == ("part-2.jsonl", 28, 27)


def test_a_new_file_is_the_only_one_to_be_read_and_tokenised(prepared_splits, bert, small_shards, calls):
    write_parts(3)[0].unlink()
    settings = [f"model={bert}", "data=set", "data.workers=1"]
    prepared_splits(*settings)
    converted = calls(load, "_convert")
    encoded = calls(TextEncoding, "encode")

    write_parts(1)
    splits = prepared_splits(*settings)

    new = [row["text"] for row in rows.labelled(10)]
    assert [text for chunk, _ in converted for text in chunk.cells("text")] == new
    assert [text for _, _, chunk in encoded for text in chunk["text"].to_pylist()] == new
    places = [split.example(index) for split in splits.values() for index in range(len(split))]
    expected = [(f"set/part-{number}.csv", line) for number in range(3) for line in range(2, 12)]
    assert sorted((place.file, place.line) for place in places) == expected


def test_a_warm_start_hashes_no_file_and_scans_only_the_first_rows(prepared_splits, bert, small_shards, calls):
    write_parts(3, size=40)
    settings = [f"model={bert}", "data=set", "data.workers=1", "data.validation_fraction=0"]
    passes = [calls(Location, "_hashed"), calls(encoding, "_first_not_utf8"), calls(load, "_convert")]
    scanned = calls(InTable, "apply")
    prepared_splits(*settings)
    cold = [len(each) for each in (*passes, scanned)]

    prepared_splits(*settings)

    assert [len(each) for each in passes] == cold[:3] == [3, 3, 30]
    assert len(scanned) - cold[3] == cold[3] / 30


def test_a_file_that_changes_but_keeps_its_size_and_time_is_read_again(prepared, bert, small_shards):
    first, _ = write_parts(2)
    settings = [f"model={bert}", "data=set", "data.workers=1"]
    prepared(*settings)
    stat = first.stat()
    first.write_bytes(first.read_bytes().replace(b",spam", b",eggs"))
    os.utime(first, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    _, train = prepared(*settings)

    assert list(train.cells("label"))[:3] == ["ham", "eggs", "eggs"]


def test_a_flipped_bit_is_found_when_its_batch_is_read_and_only_its_shard_is_rebuilt():
    built = []
    recipes = [Recipe(key, lambda done, key=key: built.append(key) or numbers(1, 2)) for key in "ab"]
    flip_a_bit_unseen(Cache("cache").entries(recipes)[1], batch=1)
    cache = Cache("cache")

    entries = cache.entries(recipes)
    assert (built, cache.findings) == (["a", "b"], [])

    assert [batch["a"][0].as_py() for entry in entries for batch in entry] == [1, 2, 1, 2]
    assert (built, [finding.code for finding in cache.findings]) == (["a", "b", "b"], ["cache-rebuilt"])


def test_a_damaged_shard_that_comes_out_differently_stops_the_run():
    flip_a_bit_unseen(Cache("cache").batches("key", lambda done: numbers(1)), batch=0)
    entry = Cache("cache").batches("key", lambda done: numbers(2))

    with pytest.raises(SafetrainError, match="cannot be made again as they were"):
        entry[0]


def test_any_file_of_the_cache_may_be_damaged(prepared_splits, bert, small_shards):
    write_parts(2)
    settings = [f"model={bert}", "data=set", "data.workers=1"]
    whole = contents(prepared_splits(*settings))
    damaged = [path for path in Path("cache").iterdir() if path.stat().st_size]
    for path in damaged:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    assert {path.suffix for path in damaged} == {".arrows", ".npy", ".json"}
    assert contents(prepared_splits(*settings)) == whole


def test_batches_of_two_types_never_share_an_entry():
    with pytest.raises(TypeError, match="other columns or types"):
        Cache("cache").batches("key", lambda done: numbers(1, 1.5))


def test_the_cache_keeps_no_file_open(prepared_splits, bert, small_shards):
    """A mixture has dozens of arrays for each source, and a process may often open only 1,024 files."""
    write_parts(2)

    splits = prepared_splits(f"model={bert}", "data=set", "data.workers=1")

    cache = splits["train"].cache.folder.resolve()
    assert [file.path for file in psutil.Process().open_files() if Path(file.path).is_relative_to(cache)] == []


def test_two_processes_build_two_shards_at_once():
    both_have_begun = multiprocessing.get_context("fork").Barrier(2)

    def build(done):
        both_have_begun.wait(timeout=30)
        return numbers(os.getpid())

    entries = Cache("cache", workers=2).entries([Recipe(key, build, size=1 << 30) for key in "ab"])

    assert len({entry[0]["a"][0].as_py() for entry in entries}) == 2


def test_the_shard_of_a_worker_that_dies_is_finished_by_its_parent():
    parent = os.getpid()
    has_begun = multiprocessing.get_context("fork").Event()

    def build(done):
        for batch in numbers(0, 1, 2)[done:]:
            yield batch
            if os.getpid() != parent:
                has_begun.set()
                os._exit(1)
            assert has_begun.wait(timeout=30)

    entries = Cache("cache", workers=2).entries([Recipe(key, build, size=1 << 30) for key in "ab"])

    assert [[batch["a"][0].as_py() for batch in entry] for entry in entries] == [[0, 1, 2]] * 2


@slow
def test_ranks_with_workers_train_as_one_process_does_from_one_shard(safetrain, on_ranks, bert):
    write_parts(3, size=20)
    settings = [f"model={bert}", "data=set", "train.max_steps=2", "train.batch_size=16", "checks.dry_run=false"]
    alone = safetrain(*settings).expect(0)

    together = on_ranks(*settings, "data.cache_dir=small", "data.workers=2", prepare=shards.shrink).expect(0)

    assert [step["loss"] for step in together.steps] == pytest.approx([step["loss"] for step in alone.steps], rel=1e-5)
    assert together.report["splits"] == alone.report["splits"]


@slow
def test_prepared_rows_hold_no_object_for_each_row(prepared_splits, bert):
    """The smallest Python object takes 16 bytes, and a pointer to it 8 more."""
    count = 60_000
    lines = (
        json.dumps({"input_ids": [0, 5 + row % 50, 5 + row // 2000, 2], "labels": row % 2}) for row in range(count)
    )
    Path("rows.jsonl").write_text("\n".join(lines))
    settings = [f"model={bert}", "data=rows.jsonl", "data.workers=1"]
    prepared_splits(*settings)
    in_arrow = pa.total_allocated_bytes()

    tracemalloc.start()
    try:
        splits = prepared_splits(*settings)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    preview = 2_000_000
    assert sum(map(len, splits.values())) == count
    assert held + pa.total_allocated_bytes() - in_arrow < preview + 8 * count

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from safetrain.config.schema import DataConfig
from safetrain.data.cache import Cache
from safetrain.data.cells import convert
from safetrain.data.columns import Role
from safetrain.data.holdout import hold_out
from safetrain.data.load import load
from safetrain.data.locating.locate import Location
from safetrain.data.readers.formats import open_source
from safetrain.data.readers.options import ReadingOptions
from tests.support import rows as made

ROLES = {"text": Role(("text",), "text"), "label": Role(("label",), "class")}


def loaded(table, roles=ROLES):
    source = open_source(Location(made.write_jsonl(Path("a.jsonl"), table)), ReadingOptions())
    return load("train", source, roles, Cache("cache"))[0]


def test_a_row_keeps_its_origin_through_chunks_and_selections():
    rows = loaded([{"text": f"row {i}", "label": "a"} for i in range(9000)])
    rows = rows.select(np.arange(9000) % 2 == 1).select(np.arange(4500) % 3 == 0)

    assert len(rows.batches) > 1
    assert rows.column("text").to_pylist() == [f"row {i}" for i in range(1, 9000, 6)]
    assert (rows.example(1400).row, rows.example(1400).line) == (8401, 8402)


def test_the_cache_follows_the_contents_and_survives_damage():
    assert loaded([{"text": "one", "label": "a"}]).column("text").to_pylist() == ["one"]
    assert loaded([{"text": "two", "label": "a"}]).column("text").to_pylist() == ["two"]
    for entry in Path("cache").glob("*.arrows"):
        entry.write_bytes(entry.read_bytes()[:40])

    assert loaded([{"text": "two", "label": "a"}]).column("text").to_pylist() == ["two"]


def test_a_cached_entry_is_not_built_again():
    Cache("cache").batches("key", lambda done: [pa.record_batch({"a": [1]})])

    assert Cache("cache").batches("key", lambda done: pytest.fail("built twice"))[0].to_pydict() == {"a": [1]}


@pytest.mark.parametrize(
    ("kind", "cells", "values", "wrong"),
    [
        (
            "class",
            [1, 2.0, " 03 ", True, float("nan"), None, [1]],
            ["1", "2", "03", "true", None, None, None],
            [4, 5, 6],
        ),
        ("text", ["a", " ", None, 7, 1.5, "\ud83d"], ["a", None, None, "7", None, None], [1, 2, 4, 5]),
        ("integers", [[1], [2.0], [1.5], [], "1 2", [None], [2**70]], [[1], [2], *[None] * 5], [2, 3, 4, 5, 6]),
        ("integers", pa.array([[1], [None], []]), [[1], None, None], [1, 2]),
        ("integers", pa.array([[1, 2], [3, 4]], pa.list_(pa.uint16(), 2)), [[1, 2], [3, 4]], []),
    ],
)
def test_cells_convert_without_loss_or_are_named(kind, cells, values, wrong):
    array, problems = convert(cells, kind)

    assert (array.to_pylist(), list(problems)) == (values, wrong)


def test_the_held_out_split_is_stratified_and_seeded():
    rows = loaded([{"text": f"row {i}", "label": "a" if i < 900 else "b" if i < 999 else "c"} for i in range(1000)])

    def held(**settings):
        return hold_out(rows, DataConfig(path="", **settings))["validation"]

    assert Counter(held().column("label").to_pylist()) == {"a": 90, "b": 10}
    assert list(held().kept) == list(held().kept) != list(held(split_seed=1).kept)
    assert list(hold_out(rows, DataConfig(path="", validation_fraction=0))) == ["train"]


@pytest.mark.parametrize("column", ["text", "group"])
def test_equal_rows_and_groups_stay_on_one_side(column):
    table = [{"text": f"row {i % 50 if column == 'text' else i}", "label": "a", "user": i % 50} for i in range(400)]
    rows = loaded(table, {**ROLES, **({"group": Role(("user",), "class")} if column == "group" else {})})

    train, validation = (set(part.column(column).to_pylist()) for part in hold_out(rows, DataConfig(path="")).values())

    assert (len(train), len(validation), train & validation) == (45, 5, set())


def test_no_class_is_held_out_whole():
    rows = loaded([{"text": f"row {i}", "label": str(i // 2 if i < 40 else i)} for i in range(60)])

    splits = hold_out(rows, DataConfig(path="", validation_fraction=0.9))

    assert len(splits["train"].column("label").unique()) == 40


def test_an_interrupted_entry_continues_where_it_stopped():
    asked = []

    def build(done):
        asked.append(done)
        for number in range(done, 4):
            if (number, len(asked)) == (2, 1):
                raise KeyboardInterrupt
            yield pa.record_batch({"a": [number]})

    with pytest.raises(KeyboardInterrupt):
        Cache("cache").batches("key", build)
    with next(Path("cache").glob("*.partial")).open("ab") as stream:
        stream.write(b"half of a batch")

    assert [batch["a"][0].as_py() for batch in Cache("cache").batches("key", build)] == [0, 1, 2, 3]
    assert asked == [0, 2]


def test_concurrent_runs_build_an_entry_once():
    builds = []

    def build(done):
        builds.append(done)
        time.sleep(0.1)
        return [pa.record_batch({"a": [1]})]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: Cache("cache").batches("key", build)[0].to_pydict(), range(4)))

    assert (builds, results) == ([0], [{"a": [1]}] * 4)

import csv
import io
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from safetrain.config.schema import DataConfig
from safetrain.data.formats import open_source
from safetrain.data.locate import Location, locate
from safetrain.findings import SafetrainError

TEXTS = ["NA", "None", "007", 'say "hi", then go', "two\nlines", "café €5"]
TABLE = [{"text": text, "label": "ab"[i % 2]} for i, text in enumerate(TEXTS)]


def read(content, name="rows.csv", **reading):
    """Each record as (line, cells), or (line, problem)."""
    path = Path(name)
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    records = []
    for chunk in open_source(Location(path), DataConfig(path=name, **reading)).read():
        columns = {n: cells if isinstance(cells, list) else cells.to_pylist() for n, cells in chunk.columns.items()}
        for i, row in enumerate(chunk.rows):
            assert row == len(records)
            cells = {column: values[i] for column, values in columns.items()}
            records.append((chunk.lines[i] if chunk.lines else None, chunk.problems.get(i, cells)))
    return records


def written(table, **dialect):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, ["text", "label"], **dialect)
    writer.writeheader()
    writer.writerows(table)
    return stream.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.csv", "|"), ("a.tsv", "\t")])
def test_text_stays_text_and_lines_stay_true(name, delimiter, encoding):
    records = read(written(TABLE, delimiter=delimiter).encode(encoding), name)

    assert records == list(zip([2, 3, 4, 5, 6, 8], TABLE, strict=True))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.lists(st.text('ab ,;\t|"\n\\é', min_size=1, max_size=8).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_written_table_reads_back_or_is_refused(texts, delimiter, ending, quoting):
    table = [{"text": text, "label": "x"} for text in texts]
    content = written(table, delimiter=delimiter, lineterminator=ending, quoting=quoting)

    try:
        records = read(content, "a.tsv" if delimiter == "\t" else "a.csv")
    except SafetrainError:
        records = read(content, "a.csv", delimiter=delimiter, quote='"')

    assert [cells for _, cells in records] == table


def test_quotes_that_are_only_text_merge_no_rows():
    lines = ['ham\t"Hello, he said', "spam\tWin now", 'ham\tbye" and left', "ham\tok then", "spam\tcall us"]

    records = read("\n".join(lines), "messages")

    assert [f"{cells['0']}\t{cells['1']}" for _, cells in records] == lines


def test_bad_records_keep_their_lines():
    assert read("text,label\n\na b,x\nc,d,x\ne f,y\ntext,label\ng h,y\n")[1:4] == [
        (4, "has 3 cells; the first row has 2"),
        (5, {"text": "e f", "label": "y"}),
        (6, "repeats the header"),
    ]
    records = read('{"a": {"b": 1}}\n\n{"a":\n3\n', "a.jsonl")
    assert records[0] == (1, {"a.b": 1})
    assert [(line, problem.split(":")[0]) for line, problem in records[1:]] == [
        (n, "is not a JSON object") for n in (3, 4)
    ]


@pytest.mark.parametrize(
    ("content", "line", "fix", "setting"),
    [
        ("text,label\na,x\ncafé,y\n".encode("cp1252"), 3, "data.encoding=cp1252", {"encoding": "cp1252"}),
        ('text,label\na,x\n"b,y\nc,x\n', 3, "data.quote=none", {"quote": "none"}),
        ("foo,bar\nbaz,qux\n", 1, "data.header=true", {"header": True}),
        ("a;b,c\nd;e,f\n", 1, "data.delimiter=,", {"delimiter": ",", "header": False}),
    ],
)
def test_an_uncertain_file_is_refused_and_the_setting_settles_it(content, line, fix, setting):
    with pytest.raises(SafetrainError) as caught:
        read(content)

    [finding] = caught.value.report.findings
    assert (finding.code, finding.examples[0].line) == ("unreadable-data", line)
    assert finding.fix.startswith(fix)
    assert all(isinstance(cells, dict) for _, cells in read(content, **setting))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "has no rows"),
        ("text,label\n", "a.csv", "has no rows"),
        ("\n\n", "a.jsonl", "has no rows"),
        ("Export\ntext,label\na,x\nb,y\n", "a.csv", "title"),
        ("Export,\n,\ntext,label\na,x\nb,y\n", "a.csv", "title above the table"),
        ("sep=,\nfrage,art\na,x\nb,y\n", "a.csv", "title above the table"),
        ("Input,Gold\ntext,label\na,x\nb,y\n", "a.csv", "title above the table"),
        ("text,text\na,b\n", "a.csv", "two columns named text"),
        (json.dumps(TABLE), "a.json", "not JSON Lines"),
        (b"PK\x03\x04", "a.xlsx", "spreadsheet"),
        (b"PAR1 cut short", "a.parquet", "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(content, name, message):
    with pytest.raises(SafetrainError, match=message):
        read(content, name)


def test_plain_text_is_a_row_a_line():
    assert read("one, two\r\n\r\n\tthree\n", "a.txt") == [(1, {"text": "one, two"}), (3, {"text": "\tthree"})]


def test_typed_formats_flatten_nested_columns():
    table = pa.table({"translation": [{"en": "a", "es": "b"}]})
    pq.write_table(table, "a.parquet")
    datasets.Dataset(table).save_to_disk("saved")

    assert read(None, "a.parquet") == read(None, "saved") == [(None, {"translation.en": "a", "translation.es": "b"})]


def test_a_saved_folder_brings_its_splits_and_test_never_becomes_validation():
    part = datasets.Dataset.from_list(TABLE)
    datasets.DatasetDict(train=part, test=part).save_to_disk("saved")

    assert {split: place.path.name for split, place in locate(DataConfig(path="saved")).items()} == {
        "train": "train",
        "test": "test",
    }
    assert locate(DataConfig(path="saved", validation="test"))["validation"].path == Path("saved/test")


@pytest.mark.parametrize(
    ("name", "count", "last_line"),
    [
        ("banking77/train.csv", 10003, 10017),
        ("sms_spam/SMSSpamCollection", 5574, 5574),
        ("goemotions/dev.tsv", 5426, 5426),
        ("sick/SICK_test_annotated.txt", 4927, 4928),
        ("wikitext2/valid.txt", 2461, 3758),
        ("gsm8k/test.jsonl", 1319, 1319),
    ],
)
def test_real_files_have_their_published_row_counts(real_data, name, count, last_line):
    records = read(None, str(real_data / name))

    assert (len(records), records[-1][0]) == (count, last_line)
    assert all(isinstance(cells, dict) for _, cells in records)

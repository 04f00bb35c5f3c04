import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from xopen import xopen

from safetrain.config.schema import DataConfig
from safetrain.data.locating.locate import Location
from safetrain.data.readers.formats import open_source
from safetrain.data.readers.options import ReadingOptions
from safetrain.findings import SafetrainError

TEXTS = ["NA", "None", "007", 'say "hi", then go', "two\nlines", "café €5"]
TABLE = [{"text": text, "label": "ab"[i % 2]} for i, text in enumerate(TEXTS)]


def read(content, name="rows.csv", **reading):
    """Each record as (line, cells), or (line, problem)."""
    path = Path(name)
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    records = []
    for chunk in open_source(Location(path), ReadingOptions.of(DataConfig(path=name, **reading))).read():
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


@pytest.mark.parametrize("separator", [", ", "; ", ",   "])
@pytest.mark.parametrize("title", ["", "Export of May\n"])
@pytest.mark.parametrize(
    ("typed", "text"),
    [("good", "good"), ('"good"', "good"), ('"so,so; fine"', "so,so; fine"), ('" kept"', " kept"), ("it's", "it's")],
)
def test_spaces_typed_after_each_separator_are_no_part_of_a_cell(separator, title, typed, text):
    lines = [separator.join(cells) for cells in [("label", "text"), ("a", typed), ("b", "bad")]]

    records = read(title + "\n".join(lines))

    assert [cells for _, cells in records] == [{"label": "a", "text": text}, {"label": "b", "text": "bad"}]


@pytest.mark.parametrize("title", ["", "Export, May\n"])
@pytest.mark.parametrize("separator", [",", ", "])
@pytest.mark.parametrize(("text", "label"), [("Blurb", "Our Verdict"), ("blurb", "our_verdict")])
def test_settings_point_out_the_header_in_any_spelling_that_finds_their_columns(title, separator, text, label):
    lines = [separator.join(cells) for cells in [("Our Verdict", "Blurb"), ("a", "good"), ("b", "bad")]]

    records = read(title + "\n".join(lines), text=text, label=label)

    assert [cells for _, cells in records] == [
        {"Our Verdict": "a", "Blurb": "good"},
        {"Our Verdict": "b", "Blurb": "bad"},
    ]


def test_completions_keep_their_first_space_under_a_header_that_has_none():
    records = read("prompt,completion\none, two\nthree, four\n")

    assert [cells["completion"] for _, cells in records] == [" two", " four"]


@st.composite
def dialects(draw):
    delimiter = draw(st.sampled_from(",;\t|"))
    return {
        "delimiter": delimiter,
        "quotechar": draw(st.sampled_from("\"'")),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n"])),
        "quoting": draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    }


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=500)
@given(
    st.lists(st.text("ab ,;\t|\"'\n\\é", min_size=1, max_size=8).filter(str.strip), min_size=1, max_size=6),
    dialects(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    st.sampled_from(["", "Export of May\n", "Export\n\nof May\n"]),
    st.booleans(),
    st.booleans(),
)
def test_a_written_table_reads_back_or_is_refused(texts, dialect, encoding, title, blank_rows, zipped):
    content, expected = title + written([], **dialect), []
    for text in texts:
        content += "\n" * blank_rows
        expected.append((content.count("\n") + 1, {"text": text, "label": "x"}))
        content += written([expected[-1][1]], **dialect).removeprefix(written([], **dialect))
    raw = gzip.compress(content.encode(encoding)) if zipped else content.encode(encoding)
    name = ("a.tsv" if dialect["delimiter"] == "\t" else "a.csv") + ".gz" * zipped

    try:
        records = read(raw, name)
    except SafetrainError:
        records = read(raw, name, delimiter=dialect["delimiter"], quote=dialect["quotechar"], encoding=encoding)

    assert records == expected


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    st.lists(st.text("ab \"'", min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(";\t|"),
)
def test_a_table_whose_quotes_are_only_text_reads_back_or_is_refused(texts, delimiter):
    """The last row is one that no CSV writer makes. Without such a row the file is CSV, and is read as that."""
    texts = [*texts, *["plain"] * len(texts), "it's 5\" long"]
    content = "".join(f"{text}{delimiter}{label}\n" for text, label in [("text", "label"), *((t, "x") for t in texts)])

    assert read(content) == [(line, {"text": text, "label": "x"}) for line, text in enumerate(texts, start=2)]


@pytest.mark.parametrize(
    "top",
    [
        "Export\ntext,label\n",
        "Export,\n,\ntext,label\n",
        "sep=,\ntext,label\n",
        "Input,Gold\n Text ,LABEL\n",
        "Umfrage\nfrage,art\n",
    ],
)
def test_a_title_above_a_clear_header_is_passed_over(top):
    records = read(top + "a b,x\nc d,y\ne f,x\ng h,y\n")

    assert [(line, list(cells.values())) for line, cells in records][:2] == [
        (top.count("\n") + 1, ["a b", "x"]),
        (top.count("\n") + 2, ["c d", "y"]),
    ]


@pytest.mark.parametrize("names", [["Query", "Positive"], ["query", "pos", "neg"]])
def test_names_that_a_class_may_have_are_a_header_where_they_fill_the_row(names):
    body = "".join(",".join(f"text {row} {column}" for column in range(len(names))) + "\n" for row in range(4))

    assert [list(cells) for _, cells in read(",".join(names) + "\n" + body)] == [names] * 4


def test_a_separator_at_the_end_of_each_line_hides_no_header():
    records = read("query,positive,\n" + "".join(f"text {row},answer {row},\n" for row in range(4)))

    assert [cells["positive"] for _, cells in records] == [f"answer {row}" for row in range(4)]


def test_a_first_row_of_the_class_positive_is_data():
    assert len(read("good,positive\nbad,negative\nfine,positive\npoor,negative\ngreat,positive\n")) == 5


def test_western_text_is_read_as_windows_1252_with_a_warning():
    Path("a.csv").write_bytes("text,label\na,x\nthe café\u2019s €5,y\n".encode("cp1252"))

    [note] = open_source(Location(Path("a.csv")), ReadingOptions()).notes

    assert read(None, "a.csv")[1] == (3, {"text": "the café\u2019s €5", "label": "y"})
    assert (note.severity, note.examples[0].line, note.fix.split()[0]) == ("warning", 3, "data.encoding=cp1252")


def test_a_sheet_reads_as_it_is_shown():
    book = openpyxl.Workbook()
    for row in [[], ["Survey"], ["Text", "Label"], ["007", 1], [], ["NA", 2.5], ["two\nlines", True]]:
        book.active.append(row)
    book.save("a.xlsx")
    assert read(None, "a.xlsx") == [
        (4, {"Text": "007", "Label": "1"}),
        (6, {"Text": "NA", "Label": "2.5"}),
        (7, {"Text": "two\nlines", "Label": "TRUE"}),
    ]

    for row in [["text", "label"], ["a", "b"]]:
        (book["More rows"] if "More rows" in book else book.create_sheet("More rows")).append(row)
    book.save("a.xlsx")

    with pytest.raises(SafetrainError, match=r"data.sheet=Sheet, or data.sheet='More rows'"):
        read(None, "a.xlsx")
    assert read(None, "a.xlsx", sheet="More rows") == [(2, {"text": "a", "label": "b"})]


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_json_reads_in_each_shape_that_pandas_writes(orient):
    content = pandas.DataFrame(TABLE).to_json(
        orient=orient, indent=1, **({"index": False} if orient == "table" else {})
    )

    assert [cells for _, cells in read(content, "a.json")] == TABLE


def test_a_json_array_gives_each_rows_line():
    assert read('[\n {"a": 1},\n\n {"a":\n 2}, 7, {"a": 1, "a": 2}]', "a.json") == [
        (2, {"a": 1}),
        (4, {"a": 2}),
        (5, "is not a JSON object: it is 7"),
        (5, "has the key a twice"),
    ]


def test_squad_is_a_row_a_question():
    asked = [
        {"id": "1", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]},
        {"id": "2", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    content = json.dumps({"version": "2", "data": [{"paragraphs": [{"context": "Ann ran.", "qas": asked}]}]}, indent=1)

    records = read(content, "a.json")

    assert [(cells["context"], cells["answers.text"]) for _, cells in records] == [
        ("Ann ran.", ["Ann"]),
        ("Ann ran.", []),
    ]
    assert all('"question"' in content.splitlines()[line - 1] for line, _ in records)


@pytest.mark.parametrize(("name", "space"), [("a.conll", "\t"), ("a.txt", " "), ("a", "\t")])
def test_conll_is_a_row_a_sentence(name, space):
    lines = ["-DOCSTART- X O", "", "# X O", '" X O', "Ann X B-PER", " ", "NA X O", *["a X O"] * 9, "", "b X O", "c O"]

    records = read("\r\n".join(lines).replace(" ", space), name)

    assert records[0] == (3, {"tokens": ["#", '"', "Ann"], "1": ["X"] * 3, "tags": ["O", "O", "B-PER"]})
    assert (records[1][0], records[2]) == (7, (19, "has 2 fields; the first line has 3"))


def test_conllu_keeps_words_and_leaves_comments_and_ranges_out():
    words = [("1-2", "del", "_"), ("1", "de", "ADP"), ("2", "el", "DET")]
    content = "# text = del\n" + "".join("\t".join([i, word, "_", tag, *"_" * 6]) + "\n" for i, word, tag in words)

    [(line, cells)] = read(content, "a.conllu")

    assert (line, cells["tokens"], cells["tags"]) == (3, ["de", "el"], ["ADP", "DET"])


def test_what_is_past_the_limits_is_refused_at_its_line():
    deep = '{"a": 1}\n' + "".join('{"a":' + "[" * n + "]" * n + "}\n" for n in (101, 100_000))
    assert read(deep, "a.jsonl")[1:] == [(2, "is nested more than 100 deep"), (3, "is nested more than 100 deep")]
    with pytest.raises(SafetrainError, match=r"line of over 50,000,000 characters\n  a.txt.gz:2"):
        read(gzip.compress(b"a\n" + b"b" * 50_000_001, 1), "a.txt.gz")
    with pytest.raises(SafetrainError, match=r"cell of over 10,000,000 characters\n  rows.csv:3"):
        read('text,label\na,x\n"' + ("b" * 99_999 + "\n") * 101)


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
        ('text,label\n"a,b",x\n"b,y\nc,x\n', 3, "data.quote=none", None),
        ('text;label\n"a;x\nb";y\n', 2, "data.quote=none", {"quote": "none"}),
        ("Export\n" + "a b.,x\nc d.,y\n" * 4, 1, "data.skip_lines=1", {"skip_lines": 1}),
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
    assert setting is None or all(isinstance(cells, dict) for _, cells in read(content, **setting))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "has no rows"),
        ("text,label\n", "a.csv", "has no rows"),
        ("\n\n", "a.jsonl", "has no rows"),
        ("text,label\ncafé,x\n".encode() + "café,y\n".encode("cp1252"), "a.csv", "mixes UTF-8 with another encoding"),
        (gzip.compress(b"text,label\n" * 99)[:-9], "a.csv.gz", "is damaged"),
        ("text,text\na,b\n", "a.csv", "two columns named text"),
        (json.dumps(TABLE, indent=1)[:-9], "a.json", "is not valid JSON\n  a.json:24"),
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


@pytest.mark.parametrize(
    ("name", "count", "last_line"),
    [
        ("banking77/train.csv", 10003, 10017),
        ("sms_spam/SMSSpamCollection", 5574, 5574),
        ("goemotions/dev.tsv", 5426, 5426),
        ("sick/SICK_test_annotated.txt", 4927, 4928),
        ("wikitext2/valid.txt", 2461, 3758),
        ("wnut17/wnut17train.conll", 3394, 66113),
        ("xquad/xquad.en.json", 1190, 13336),
        ("gsm8k/test.jsonl", 1319, 1319),
    ],
)
def test_real_files_have_their_published_row_counts(real_data, name, count, last_line):
    records = read(None, str(real_data / name))

    assert (len(records), records[-1][0]) == (count, last_line)
    assert all(isinstance(cells, dict) for _, cells in records)


SENTENCES = {
    "cp1252": [
        "Größe und Qualität sind prima",
        "Très déçu, le colis n\u2019est pas arrivé",
        "¿Dónde está mi envío? ½ año",
    ],
    "cp1250": ["Zboží přišlo včas, děkuji", "Příliš dlouhá doba doručení", "Všechno je v pořádku, můžu doporučit"],
    "cp1251": ["отличный фильм, всем советую", "доставка задержалась на неделю", "качество могло быть лучше"],
    "gbk": ["这个商品质量很好我很满意", "快递太慢了等了一个星期", "客服态度不错下次还会再来"],
    "shift_jis": ["とても良い商品でした", "配達が遅れて困りました", "また利用したいと思います"],
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_legacy_encoding_is_guessed_and_told(encoding):
    table = [{"text": "plain", "label": "x"}] * 3 + [{"text": text, "label": "y"} for text in SENTENCES[encoding] * 4]

    records = read(written(table).encode(encoding), "a.csv")

    assert [cells for _, cells in records] == table
    [note] = open_source(Location(Path("a.csv")), ReadingOptions()).notes
    assert (note.code, note.examples[0].line) == ("reading-assumed", 5)


def test_utf8_is_never_second_guessed():
    table = [{"text": text, "label": "x"} for text in ("<meta charset=iso-8859-1> +AGE- ~{", "café")]

    assert [cells for _, cells in read(written(table))] == table


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst"])
def test_compression_goes_by_the_first_bytes_and_damage_is_named(compression):
    with xopen(f"a.{compression}", "wb", threads=0) as file:
        file.write(written(TABLE * 50).encode())
    packed = Path(f"a.{compression}").read_bytes()

    assert read(packed, "rows.csv") == read(written(TABLE * 50), f"rows.csv.{compression}")
    for damaged in (packed[:-20], packed[:30] + bytes(40) + packed[70:]):
        with pytest.raises(SafetrainError, match="unreadable-data"):
            read(damaged, "rows.csv")

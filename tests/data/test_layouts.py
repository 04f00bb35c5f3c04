"""Files as people have them. Each is read as it was meant, or asks with choices that all give that."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import transformers as hf

from tests.support import models, rows
from tests.support.shell import split_by_shell

pytestmark = pytest.mark.slow

LAYOUTS = Path(__file__).parent / "layouts"
SETTING = r"[\w.]+=(?:'[^']*'|[^\s,]+)"
FIRST = "The ladder works well and arrived early."
SECOND = "The blanket broke within a week."


@pytest.fixture(scope="session")
def readers(tmp_path_factory):
    """Models that read any text, a letter a token."""
    encoder = models.bert_config(vocab_size=models.LETTERS, max_position_embeddings=256)
    t5 = hf.T5Config(
        vocab_size=models.LETTERS,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        pad_token_id=models.PAD,
        eos_token_id=models.END,
        decoder_start_token_id=models.PAD,
    )
    return {
        "bert": models.save(tmp_path_factory.mktemp("reader"), hf.BertModel, encoder, models.letters()),
        "t5": models.save(tmp_path_factory.mktemp("t5"), hf.T5ForConditionalGeneration, t5, models.letters("$A </s>")),
    }


def choices(outcome):
    """The settings of each choice that a refusal prints, as a shell splits them."""
    fix = re.search(r"error\[.*?\n  fix: ([^\n]*)", outcome.output, re.DOTALL)[1]
    found = [re.match(f"({SETTING} ?)+", choice) for choice in fix.split(", or ")]
    assert all(found), fix
    return [split_by_shell(each[0]) for each in found]


def endings(safetrain, command, depth=0):
    """Every outcome that following the printed fixes can lead to."""
    outcome = safetrain("prepare", *command)
    if outcome.status == 0:
        return [outcome]
    assert depth < 3, outcome.output
    return [end for choice in choices(outcome) for end in endings(safetrain, [*command, *choice], depth + 1)]


def shuffled(name, seed):
    """The same layout with its lines in another order. Seed 0 is the file itself."""
    lines = (LAYOUTS / name).read_text().splitlines()
    if seed and not name.endswith(".json"):
        random.Random(seed).shuffle(lines)
    Path(name).write_text("\n".join(lines) + "\n")


CLASSIFIED = ("classification", 60, {"text": "text", "label": "label"})
CASES = {
    "label_then_text.txt": ([], *CLASSIFIED, ["0", "1"]),
    "fasttext.txt": ([], *CLASSIFIED, ["bad", "good"]),
    "text_at_label.txt": ([], *CLASSIFIED, ["bad", "good"]),
    "aligned_text.txt": (["data.label_file=aligned_labels.txt"], *CLASSIFIED, ["0", "1"]),
    "pairs_without_header.csv": ([], "regression", 59, {"text": "0", "text_pair": "1", "label": "2"}, None),
    "dialogues.jsonl": (["data.text=dialogue"], "seq2seq", 60, {"text": "dialogue", "target": "summary"}, None),
    "keyed_by_id.json": (
        [],
        "classification",
        60,
        {"text": "QUESTION", "text_pair": "PASSAGES", "label": "decision"},
        ["no", "yes"],
    ),
    "splits_in_one_document.json": (
        ["data.validation=val"],
        "classification",
        50,
        {"text": "0", "label": "1"},
        ["bad", "good"],
    ),
    "character_spans.jsonl": (
        [],
        "token_classification",
        60,
        {"text": "text", "label": "label"},
        ["O", "B-PLACE", "B-PRODUCT"],
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_every_printed_fix_ends_as_the_file_was_meant(safetrain, readers, name, seed):
    typed, task, count, columns, labels = CASES[name]
    for each in {name, "aligned_labels.txt"}:
        shuffled(each, seed)

    ends = endings(safetrain, [f"model={readers['t5' if task == 'seq2seq' else 'bert']}", f"data={name}", *typed])

    for outcome in ends:
        data = outcome.config["data"]
        assert outcome.report["task"] == task, outcome.output
        assert sum(split["rows"] for split in outcome.report["splits"].values()) == count
        assert {key: data[key] for key in ("text", "text_pair", "label", "target") if data[key]} == columns
        assert sorted(outcome.report["labels"] or []) == sorted(labels or [])
        assert not {"unused-column", "unused-setting"} & set(outcome.codes)


@pytest.mark.parametrize("name", ["label_then_text.txt", "fasttext.txt", "text_at_label.txt"])
def test_the_label_is_no_part_of_the_text_and_the_reading_is_told(safetrain, readers, name):
    job = ["prepare", f"model={readers['bert']}", f"data={LAYOUTS / name}", "data.validation_fraction=0"]

    told = safetrain(*job).expect(0)
    as_text = safetrain(*job, "task=masked_lm").expect(0)

    assert f"<s>{FIRST}</s>" in told.report["example"]
    assert told.finding("reading-assumed")["severity"] == "note"
    assert as_text.finding("reading-assumed")["severity"] == "warning"
    assert safetrain(*job, "data.format=text").expect(0).codes == []


def test_a_column_of_sentences_that_positions_leave_out_is_told(safetrain, readers):
    job = ["prepare", f"model={readers['bert']}", f"data={LAYOUTS / 'pairs_without_header.csv'}", "data.label=2"]

    alone = safetrain(*job, "data.text=0").expect(0)
    fixed = safetrain(*job, *alone.pasted("unused-column"), "data.validation_fraction=0").expect(0)

    assert alone.finding("unused-column")["severity"] == "warning"
    assert f"<s>{FIRST}</s>{SECOND}</s>" in fixed.report["example"]
    assert "unused-column" not in fixed.codes


def test_a_list_of_passages_is_joined(safetrain, readers):
    job = [f"data={LAYOUTS / 'keyed_by_id.json'}", "data.text=QUESTION", "data.text_pair=PASSAGES"]

    outcome = safetrain("prepare", f"model={readers['bert']}", *job, "data.validation_fraction=0").expect(0)

    assert f"keeping?</s>{FIRST}\nIt was ordered on day 0.</s>" in outcome.report["example"]
    assert "PASSAGES is joined" in outcome.finding("reading-assumed")["message"]


def test_a_key_of_the_document_is_a_split(safetrain, readers):
    path = LAYOUTS / "splits_in_one_document.json"

    outcome = safetrain("prepare", f"model={readers['bert']}", f"data={path}", "data.validation=val").expect(0)

    document = json.loads(path.read_text())
    counts = {name: split["rows"] for name, split in outcome.report["splits"].items()}
    assert counts == {"train": len(document["train"]), "validation": len(document["val"])}


def test_labels_must_have_as_many_lines_as_the_text(safetrain, readers):
    Path("labels.txt").write_text("".join((LAYOUTS / "aligned_labels.txt").read_text().splitlines(keepends=True)[1:]))

    job = [f"model={readers['bert']}", f"data={LAYOUTS / 'aligned_text.txt'}", "data.label_file=labels.txt"]

    assert "aligned_text.txt goes on after labels.txt has ended" in safetrain("prepare", *job).expect(3).output


def test_spans_are_learnt_and_predicted_as_spans(safetrain, readers):
    path = LAYOUTS / "character_spans.jsonl"
    job = ["train.lr=2e-2", "train.max_steps=200", "train.batch_size=16", "data.validation_fraction=0"]
    trained = safetrain(f"model={readers['bert']}", f"data={path}", *job).expect(0)

    predicted = safetrain("predict", f"model={trained.model}", f"data={path}").expect(0).predictions

    expected = [json.loads(line)["label"] for line in path.read_text().splitlines()]
    assert [row["prediction"] for row in predicted] == expected


@pytest.mark.parametrize(
    ("spans", "severity"),
    [
        ([[4, 99, "PRODUCT"]], "error"),
        ([[4, 10, "PRODUCT"], [8, 14, "PLACE"]], "error"),
        ([{"start": 4, "end": 10, "label": "PRODUCT", "text": "Lisbon"}], "error"),
        ([[5, 10, "PRODUCT"]], "warning"),
    ],
)
def test_spans_are_checked_against_their_text(safetrain, readers, spans, severity):
    path = Path(shutil.copyfile(LAYOUTS / "character_spans.jsonl", "spans.jsonl"))
    with path.open("a") as stream:
        stream.write(json.dumps({"text": "The kettle was sent to Lisbon.", "label": spans}) + "\n")

    finding = safetrain("prepare", f"model={readers['bert']}", f"data={path}").finding("entity-span-invalid")

    assert (finding["severity"], finding["examples"][0]["line"]) == (severity, 61)


def test_spans_beside_a_label_do_not_overrule_it(safetrain, readers):
    table = [{"text": "The kettle", "intent": name, "entities": [[4, 10, "PRODUCT"]]} for name in "ab" * 15]
    job = ["prepare", f"model={readers['bert']}", f"data={rows.write_jsonl(Path('rows.jsonl'), table)}"]

    assert safetrain(*job).expect(0).report["labels"] == ["a", "b"]
    assert safetrain(*job, "data.label=entities").expect(0).report["task"] == "token_classification"


def test_several_answers_are_not_joined_into_one(safetrain, readers):
    data = rows.write_jsonl(Path("rows.jsonl"), [{"question": "Where?", "answer": ["Paris", "paris"]}] * 9)

    finding = safetrain("prepare", f"model={readers['t5']}", f"data={data}").refused("malformed-row")

    assert "which is not one text" in finding["examples"][0]["detail"]


@pytest.mark.parametrize(
    ("line", "layout"),
    [
        ("{verse} And he said thing {n} unto them.", "label_first"),
        ("{topic} the game number {n} was good.", "label_first"),
        ("{topic}: The game number {n} was good.", "label_first"),
        ("game {n} was good {topic}", "label_last"),
    ],
)
def test_a_word_that_may_be_a_label_is_asked_about(safetrain, readers, line, layout):
    topics = ["sports", "politics", "science"]
    lines = [line.format(n=n, verse=n % 25 + 1, topic=topics[n % 3]) for n in range(100)]
    Path("lines.txt").write_text("\n".join(lines))

    outcome = safetrain("prepare", f"model={readers['bert']}", "data=lines.txt").expect(3)

    assert choices(outcome) == [[f"data.format={layout}"], ["data.format=text"]]

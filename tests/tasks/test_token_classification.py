import pytest

from safetrain.tasks.metrics.entities import entities, entity_scores
from tests.support import jobs, models, rows


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        ("B-a I-a O B-a B-a I-b", [("a", 0, 2), ("a", 3, 4), ("a", 4, 5), ("b", 5, 6)]),
        ("I-a I-a B-a O I-b-c", [("a", 0, 2), ("a", 2, 3), ("b-c", 4, 5)]),
        ("B-a E-a S-a B-a L-a U-a", [("a", 0, 2), ("a", 2, 3), ("a", 3, 5), ("a", 5, 6)]),
        ("NOUN NOUN", [("NOUN", 0, 1), ("NOUN", 1, 2)]),
    ],
)
def test_entities_are_read_in_every_scheme(tags, found):
    assert list(entities(tags.split())) == found


def test_an_entity_counts_only_if_type_and_ends_are_right():
    sentences = [("B-a I-a O B-b", "B-a O O B-b"), ("B-a O", "B-b B-b")]

    scores = entity_scores([0, 1], ((true.split(), guess.split()) for true, guess in sentences))

    assert {name: each.value for name, each in scores.items()} == pytest.approx(
        {"precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7, "accuracy": 3 / 6}
    )


def test_a_words_first_token_carries_its_tag_and_long_sentences_lose_nothing(prepared, char_bert, tmp_path):
    data = [{"tokens": ["Ann", "", "saw", "Cyril", "x" * 20, "Bo"], "tags": ["B-P", "O", "O", "B-P", "O", "B-P"]}]

    task, train = prepared(
        f"model={char_bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}", "data.max_length=12"
    )

    pairs = zip(*(sum(train.column(name).to_pylist(), []) for name in ("input_ids", "labels")), strict=True)  # noqa: RUF017
    trained = [(models.letters().decode([token]), task.labels[label]) for token, label in pairs if label >= 0]
    assert trained == [("A", "B-P"), ("s", "O"), ("C", "B-P"), ("x", "O"), ("B", "B-P")]
    assert (len(train), train.lengths("input_ids").max()) == (4, 12)


def test_windows_are_scored_and_predicted_as_one_sentence(safetrain, char_bert, tmp_path):
    path = rows.write_jsonl(tmp_path / "a.jsonl", data := jobs.tagged(20))
    command = [f"model={char_bert}", f"data={path}", f"data.validation={path}", "data.max_length=12", "device=cpu"]
    trained = safetrain(*command, "train.lr=2e-2", "train.max_steps=3").expect(0)

    lines = safetrain("predict", f"model={trained.model}", f"data={path}", "device=cpu").predictions

    pairs = [
        pair
        for row, line in zip(data, lines, strict=True)
        for pair in zip(row["tags"], line["prediction"], strict=True)
    ]
    right, true, guessed = pairs.count(("B-PER", "B-PER")), *(side.count("B-PER") for side in zip(*pairs, strict=True))
    assert trained.report["metrics"]["validation"]["f1"] == pytest.approx(2 * right / (true + guessed))
    assert trained.report["splits"]["train"]["rows"] == 20 < trained.report["splits"]["train"]["examples"]
    assert [line["words"] for line in lines] == [row["tokens"] for row in data]


@pytest.mark.parametrize(("tags", "code"), [(["O"], "malformed-row"), (["O", "B-LOC"], "label-out-of-range")])
def test_a_bad_sentence_is_named(safetrain, char_bert, tmp_path, tags, code):
    path = rows.write_jsonl(tmp_path / "a.jsonl", [*jobs.tagged(9), {"tokens": ["a", "b"], "tags": tags}])

    finding = safetrain(f"model={char_bert}", f"data={path}", "data.labels=[O,B-PER]").refused(code)

    assert [example["line"] for example in finding["examples"]] == [10]


def test_tokenised_tags_are_not_taken_for_a_language_models_targets(safetrain, bert, tmp_path):
    data = [{**row, "labels": [-100, *(i % 3 for i in row["input_ids"][1:])]} for row in rows.tokenised(40)]
    command = [f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}", "train.max_steps=1"]

    fix = safetrain(*command).pasted("task-mismatch")

    assert safetrain(*command, *fix).expect(0).report["labels"] == ["0", "1", "2"]

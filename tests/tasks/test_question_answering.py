import pytest

from safetrain.tasks.metrics.answers import match
from tests.support import jobs, models, rows

CONTEXT = "one two three four five six seven eight nine ten"


@pytest.mark.parametrize(
    ("guess", "accepted", "scores"),
    [
        ("The Eiffel Tower!", ["eiffel tower"], (1, 1)),
        ("tower of London", ["Paris", "the Eiffel tower"], (0, 2 * (1 / 3) * (1 / 2) / (1 / 3 + 1 / 2))),
        ("", [], (1, 1)),
        ("Paris", [], (0, 0)),
        ("", ["Paris"], (0, 0)),
    ],
)
def test_exact_match_and_f1_are_squads(guess, accepted, scores):
    assert match(guess, accepted) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("write", "cells"),
    [
        (rows.write_jsonl, {"answers": {"text": ["seven"], "answer_start": [28]}}),
        (rows.write_jsonl, {"answers": [{"text": "seven", "answer_start": 28}]}),
        (rows.write_csv, {"answers": {"text": ["seven"], "answer_start": [28]}}),
        (rows.write_csv, {"answer": "seven", "answer_start": 28}),
        (rows.write_csv, {"answer": "seven"}),
    ],
)
def test_windows_cover_the_context_and_point_at_the_answer(prepared, char_bert, tmp_path, write, cells):
    path = write(tmp_path / f"a.{write.__name__[6:]}", [{"question": "7?", "context": CONTEXT, **cells}])

    _, train = prepared(f"model={char_bert}", f"data={path}", "data.max_length=24", "data.stride=8")

    windows, decode = train.column("input_ids").to_pylist(), models.letters().decode
    spans = [decode(ids[a : b + 1]) for ids, (a, b) in zip(windows, train.column("labels").to_pylist(), strict=True)]
    assert [decode(ids) for ids in windows] == [f"<s>7?</s>{CONTEXT[at : at + 19]}</s>" for at in (0, 11, 22, 33)]
    assert spans == ["<s>", "<s>", "seven", "<s>"]


@pytest.mark.parametrize(("start", "detail"), [(1, "it stands at 0"), (99, "is outside it")])
def test_an_offset_that_misses_its_answer_is_named(safetrain, char_bert, tmp_path, start, detail):
    data = [
        *jobs.questions(12),
        {"question": "1?", "context": CONTEXT, "answers": {"text": ["one"], "answer_start": [start]}},
    ]
    command = ["prepare", f"model={char_bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}"]

    outcome = safetrain(*command)

    [example] = outcome.refused("answer-span-invalid")["examples"]
    assert (example["line"], detail in example["detail"]) == (13, True)
    safetrain(*command, *outcome.pasted("answer-span-invalid")).expect(0)


def test_a_model_learns_to_answer_and_to_abstain(safetrain, char_bert, tmp_path):
    data = [
        {"question": "who?", "context": f"{'so ' * (i % 9)}{'Q' if i % 2 else 'no'} ran", "answer": "Q" * (i % 2)}
        for i in range(18)
    ]
    path = rows.write_csv(tmp_path / "a.csv", data)
    command = [
        f"model={char_bert}",
        f"data={path}",
        f"data.validation={path}",
        "data.max_length=24",
        "eval.every=99",
    ]

    trained = safetrain(*command, "train.lr=2e-2", "train.max_steps=40").expect(0)

    lines = safetrain("predict", f"model={trained.model}", f"data={path}").predictions
    assert [line["prediction"] for line in lines] == [row["answer"] for row in data]
    assert [line["start"] for line in lines[1::2]] == [row["context"].index("Q") for row in data[1::2]]
    assert trained.report["metrics"]["validation"]["exact_match"] == 1


def test_questions_on_one_context_stay_on_one_side(prepared, char_bert, tmp_path):
    data = [{**row, "question": f"who {i}?"} for row in jobs.questions(20) for i in range(3)]

    _, train = prepared(
        f"model={char_bert}",
        f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}",
        "data.validation_fraction=0.2",
    )

    assert (len(train), len(train.column("text_pair").unique())) == (48, 16)


def test_tokenised_positions_train_and_are_checked(safetrain, bert, tmp_path):
    data = [{"input_ids": row["input_ids"], "start_positions": 1, "end_positions": 2} for row in rows.tokenised(30)]
    data[3]["end_positions"] = 40
    command = [
        f"model={bert}",
        f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}",
        "train.lr=3e-2",
        "train.max_steps=20",
    ]

    outcome = safetrain(*command)

    assert outcome.refused("answer-span-invalid")["examples"][0]["line"] == 4
    fixed = safetrain(*command, *outcome.pasted("answer-span-invalid"), "eval.every=20").expect(0)
    assert fixed.report["metrics"]["validation"]["exact_match"] == 1

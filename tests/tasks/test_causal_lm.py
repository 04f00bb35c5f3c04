import json
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.support import jobs, models, rows

TURN = "{% for m in messages %}[{{ m.role }}]BODY<end>\n{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
TEMPLATES = {
    "plain": TURN.replace("BODY", "{{ m.content }}"),
    "marked": TURN.replace("BODY", "{% generation %}{{ m.content }}{% endgeneration %}"),
    # As in reasoning models, a turn reads differently once it is no longer the last.
    "unstable": TURN.replace("BODY", "{{ m.content | trim }}").replace("role }}]", "role }}{{ '!' if loop.last }}]"),
    "no prompt": TURN.replace("BODY", "{{ m.content }}").partition("{{ '[as")[0],
}
CHAT = [("system", "be brief"), ("user", "hi"), ("assistant", "hi"), ("user", "[assistant]hi"), ("assistant", "bye")]
MESSAGES = [{"role": role, "content": content} for role, content in CHAT]


@pytest.fixture
def shown(prepared, llama):
    """The text of each encoded row, with what is trained in brackets."""

    def encode(data, *settings):
        _, train = prepared(f"model={llama}", f"data={rows.write_jsonl(Path('a.jsonl'), data)}", *settings)
        texts = []
        for ids, labels in zip(train.column("input_ids").to_pylist(), train.column("labels").to_pylist(), strict=True):
            assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
            letters = [(models.letters_of([token]), label >= 0) for token, label in zip(ids, labels, strict=True)]
            texts.append("".join(f"«{text}»" if trained else text for text, trained in letters).replace("»«", ""))
        return texts

    return encode


def template(text):
    Path("template.jinja").write_text(text)
    return "model.chat_template=template.jinja"


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_answers_and_their_ends_are_trained_under_any_template(shown, name):
    [text] = shown([{"messages": MESSAGES}], template(TEMPLATES[name]))

    expected = (
        "[system]be brief<end>\n[user]hi<end>\n[assistant]«hi<end>»\n[user][assistant]hi<end>\n[assistant]«bye<end>»\n"
    )
    assert text.replace("!", "") == expected


def test_a_template_with_no_end_token_gets_one(shown):
    [text] = shown(
        [{"messages": MESSAGES[1:3]}], template("{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}")
    )

    assert text == "user: hi.assistant: «hi.</s>»"


@pytest.mark.parametrize(("setting", "trained"), [("assistant", 2), ("last", 1)])
def test_train_on_picks_the_turns(shown, setting, trained):
    assert shown([{"messages": MESSAGES}], f"data.train_on={setting}")[0].count("«") == trained


def test_train_on_all_trains_every_token_but_the_first(shown):
    assert shown([{"prompt": "a", "completion": " b"}], "data.train_on=all") == ["<s>«a b</s>»"]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                {"role": "system", "content": "s"},
                {"role": "user", "content": [{"type": "text", "text": "a\n\nb"}]},
                {"role": "assistant", "content": "c"},
            ]
        },
        {"system": "s", "conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"system": "s", "instruction": "a", "input": "b", "output": "c"},
        {
            "system": "s",
            "prompt": [{"role": "user", "content": "a\n\nb"}],
            "completion": [{"role": "assistant", "content": "c"}],
        },
    ],
)
def test_openai_sharegpt_and_alpaca_give_one_row(shown, row):
    assert shown([row]) == ["<s>### System:\ns\n### User:\na\n\nb\n### Assistant:\n«c</s>»\n"]


def test_tool_calls_are_trained_and_their_results_are_not(shown):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [
        MESSAGES[1],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        MESSAGES[4],
    ]
    native = TURN.replace(
        "BODY",
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.a }}){% endfor %}",
    )

    [own], [spelt] = (shown([{"messages": turns}], template(each)) for each in (native, TEMPLATES["plain"]))

    assert own == "[user]hi<end>\n[assistant]«add(1)<end>»\n[tool]2<end>\n[assistant]«bye<end>»\n"
    assert spelt == own.replace("add(1)", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>')


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        (MESSAGES[:2], "no-target-tokens"),
        ([MESSAGES[1], {"role": "narrator", "content": "a"}], "malformed-row"),
        ([MESSAGES[1], {"role": "assistant", "content": ""}], "malformed-row"),
        ("hi", "malformed-row"),
    ],
)
def test_a_bad_chat_is_named(safetrain, llama, tmp_path, messages, code):
    path = rows.write_jsonl(tmp_path / "a.jsonl", [*jobs.chats(5), {"messages": messages}])

    assert [each["line"] for each in safetrain(f"model={llama}", f"data={path}").refused(code)["examples"]] == [6]


def test_a_prompt_gets_one_start_a_seam_and_an_end(shown):
    data = [{"question": "a?", "answer": "b"}, {"question": "<s>c?", "answer": "d</s>"}]

    assert shown(data) == ["<s>a?\n«b</s>»", "<s>c?\n«d</s>»"]


def test_a_cut_answer_gets_no_false_end_and_a_lost_one_is_refused(shown, safetrain, llama):
    assert shown([{"prompt": "a", "completion": " long answer"}], "data.max_length=6") == ["<s>a« lon»"]
    data = [{"prompt": "a long prompt", "completion": " b"}, {"prompt": "a", "completion": " b"}]
    command = [f"model={llama}", f"data={rows.write_jsonl(Path('b.jsonl'), data)}", "data.max_length=6"]

    fix = safetrain(*command).pasted("no-target-tokens")

    assert shown(data, "data.max_length=6", *fix)[0] == "<s>pt« b</s>»"


def test_long_documents_are_chunked_and_every_token_is_a_target_once(shown):
    assert shown([{"text": "abcdefg"}, {"text": "h"}], "data.max_length=4") == [
        "<s>«abc»",
        "c«def»",
        "f«g</s>»",
        "<s>«h</s>»",
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_blocks_hold_all_of_the_text(prepared, llama, name):
    Path(name).write_text("abc\ndefg\n" if name == "a.txt" else '{"text": "abc"}\n{"text": "defg"}\n')

    _, train = prepared(f"model={llama}", f"data={name}", "data.block_size=6")

    end = "\n" if name == "a.txt" else "</s>"
    assert list(map(models.letters_of, train.column("input_ids").to_pylist())) == [f"<s>abc{end}d", f"<s>efg{end}"]


def test_the_loss_is_transformers_own_and_the_end_is_trained_when_it_also_pads(safetrain, tmp_path):
    config = models.gpt2_config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    folder = models.save(tmp_path / "gpt2", hf.GPT2LMHeadModel, config, models.tokenizer("$A", pad=None))
    data = [{"prompt": "w1 w2 ", "completion": "w3"}, {"prompt": "w4 ", "completion": "w5 w6 w7"}]
    command = [f"model={folder}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}", "data.validation_fraction=0"]

    outcome = safetrain(*command, "train.max_steps=1", "train.precision=fp32").expect(0)

    ids, labels = (
        torch.tensor([[6, 7, 8, 2, 2], [9, 10, 11, 12, 2]]),
        torch.tensor([[-100, -100, 8, 2, -100], [-100, 10, 11, 12, 2]]),
    )
    assert outcome.steps[0]["loss"] == pytest.approx(
        hf.GPT2LMHeadModel.from_pretrained(folder)(ids, labels=labels).loss.item()
    )
    assert "w1 w2⟦w3 </s>⟧" in outcome.output


def test_the_export_stops_at_the_end_of_a_turn_and_answers_bare_prompts(safetrain, llama, tmp_path):
    path = rows.write_jsonl(tmp_path / "a.jsonl", [{"messages": MESSAGES[1:3]}] * 4)
    command = [f"model={llama}", f"data={path}", template(TEMPLATES["plain"]), "train.lr=3e-2", "train.max_steps=30"]
    trained = safetrain(*command).expect(0)
    Path("ask.txt").write_text("hi\n")

    [line] = safetrain("predict", f"model={trained.model}", "data=ask.txt", "generate.max_new_tokens=9").predictions

    assert line["prediction"] == "hi"
    assert json.loads((trained.model / "generation_config.json").read_text())["eos_token_id"] == [5, models.END]


def test_an_encoder_is_no_causal_model(safetrain, bert, reviews):
    assert (
        "task=masked_lm"
        in safetrain(f"model={bert}", f"data={reviews}", "task=causal_lm").refused("task-mismatch")["fix"]
    )

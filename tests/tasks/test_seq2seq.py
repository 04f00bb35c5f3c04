import pytest
import sacrebleu
import transformers as hf

from tests.support import models, rows

pytestmark = pytest.mark.slow


def test_scores_are_sacrebleus_on_what_the_export_generates(safetrain, marian, tmp_path):
    data = [{"source": f"w{i % 4} w9", "target": f"w{10 + i % 4} w20 w21 w22 w23 w24"} for i in range(64)]
    held_out = [{**row, "target": row["target"] + " w30 w31 w32"} for row in data[:4]]
    outcome = safetrain(
        f"model={marian}",
        f"data={rows.write_csv(tmp_path / 'a.csv', data)}",
        f"data.validation={rows.write_csv(tmp_path / 'b.csv', held_out)}",
        *("train.lr=2e-2", "train.max_steps=60", "eval.every=60", "data.max_target_length=7", "train.precision=fp32"),
    ).expect(0)

    model = hf.AutoModelForSeq2SeqLM.from_pretrained(outcome.folder / "model")
    tokenizer = hf.AutoTokenizer.from_pretrained(outcome.folder / "model")
    generated = model.generate(**tokenizer([row["source"] for row in held_out], return_tensors="pt"), max_new_tokens=9)
    written, uncut = tokenizer.batch_decode(generated, skip_special_tokens=True), [[row["target"] for row in held_out]]
    metrics = outcome.report["metrics"]["validation"]
    assert 30 < metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(written, uncut).score)
    assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(written, uncut).score)


@pytest.mark.parametrize("template", ["$A </s>", "$A"])
def test_whole_targets_end_and_cut_ones_get_no_false_end(prepared, marian, tmp_path, template):
    models.tokenizer(template).save_pretrained("own")
    data = rows.write_csv(tmp_path / "a.csv", [{"source": "w0", "target": t} for t in ("w1 w2", "w1 w2 w3 w4")])

    _, train = prepared(f"model={marian}", "model.tokenizer=own", f"data={data}", "data.max_target_length=3")

    assert train.column("labels").to_pylist() == [[6, 7, models.END], [6, 7, 8]]


def test_the_direction_of_translation_is_never_guessed(safetrain, prepared, marian, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"translation": {"en": "w1", "es": "w2"}}] * 3)
    command = [f"model={marian}", f"data={data}"]

    outcome = safetrain(*command)

    outcome.refused("language-code")
    assert prepared(*command, *outcome.pasted("language-code"))[1].column("input_ids")[0].as_py() == [6, 2]
    backwards = prepared(*command, "data.source_lang=es", "data.target_lang=en", "data.prefix=w0 ")[1]
    assert backwards.column("input_ids")[0].as_py() == [5, 7, 2]


def test_a_multilingual_tokenizer_gets_its_language_tokens(safetrain, prepared, tmp_path):
    vocabulary = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b")]
    tokenizer = hf.MBart50Tokenizer(vocab=vocabulary)
    models.save(tmp_path / "own", hf.MarianMTModel, models.marian_config(vocab_size=len(tokenizer)), tokenizer)
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"translation": {"en": "a", "de": "b"}}] * 3)
    command = ["model=own", f"data={data}", "data.source_lang=en_XX"]

    outcome = safetrain(*command, "data.target_lang=de")

    assert outcome.pasted("language-code") == ["data.target_lang=de_DE"]
    task, train = prepared(*command, "data.target_lang=de_DE")
    german = tokenizer.convert_tokens_to_ids("de_DE")
    assert train.column("labels")[0][0].as_py() == task.generation["forced_bos_token_id"] == german


def test_a_model_that_knows_prefixes_offers_them(safetrain, tmp_path):
    config = models.marian_config(task_specific_params={"summarization": {"prefix": "summarize: "}})
    models.save(tmp_path / "own", hf.MarianMTModel, config, models.tokenizer())
    command = ["prepare", "model=own", f"data={rows.write_csv(tmp_path / 'a.csv', rows.pairs(9))}"]

    fixed = safetrain(*command, *safetrain(*command).pasted("prefix-unset")).expect(0)

    assert (fixed.codes, fixed.config["data"]["prefix"]) == ([], "summarize: ")


def test_generation_beyond_the_decoders_positions_is_refused(safetrain, marian, tmp_path):
    data = rows.write_csv(tmp_path / "a.csv", rows.pairs(9))

    outcome = safetrain(f"model={marian}", f"data={data}", "generate.max_new_tokens=513")

    assert outcome.pasted("sequence-too-long") == ["generate.max_new_tokens=512"]


def test_two_files_must_match_line_for_line(safetrain, prepared, marian, tmp_path):
    (tmp_path / "source.txt").write_text("w1\nw2\n")
    (tmp_path / "target.txt").write_text("w3\nw4\n")
    command = [f"model={marian}", "data=source.txt", "data.target_file=target.txt"]
    assert prepared(*command)[1].column("labels").to_pylist() == [[8, 2], [9, 2]]

    (tmp_path / "target.txt").write_text("w3\n")

    assert safetrain(*command).refused("unreadable-data")["examples"][0]["line"] == 2

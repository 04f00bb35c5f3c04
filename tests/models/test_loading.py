import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.support import models, rows

pytestmark = pytest.mark.slow


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nobody/nothing", "is not a preset, a folder or a model on the hub"),
        ("robrta", "did you mean model=roberta?"),
        ("./no/such/folder", "is not a preset, a folder or a model on the hub"),
        ("someone/gated", "ask for access at https://huggingface.co/someone/gated"),
        (".", "is not a folder with a config.json"),
    ],
)
def test_a_model_that_cannot_be_had_gets_a_short_message(safetrain, hub, reviews, name, message):
    outcome = safetrain(f"model={name}", f"data={reviews}")

    outcome.refused("model-unavailable")
    assert message in outcome.output
    assert len(outcome.output.splitlines()) <= 4


def test_an_unreachable_hub_gets_a_short_message(safetrain, hub, reviews, monkeypatch):
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("time.sleep", lambda _: None)

    outcome = safetrain("model=someone/model", f"data={reviews}")

    assert "the hub cannot be reached" in outcome.refused("model-unavailable")["message"]
    assert len(outcome.output.splitlines()) <= 4


def test_raw_text_is_not_run_through_a_made_up_tokenizer(safetrain, reviews, tmp_path):
    models.save(tmp_path / "bare", hf.BertModel, models.bert_config())
    (tmp_path / "bare" / "tokenizer_config.json").write_text("{}")

    assert "needs a tokenizer" in safetrain("model=bare", f"data={reviews}").refused("model-unavailable")["message"]


@pytest.mark.parametrize("damage", ["renamed keys", "larger table"])
def test_a_backbone_that_does_not_load_is_refused(safetrain, bert, reviews, tmp_path, damage):
    folder = shutil.copytree(bert, tmp_path / "bert")
    command = ["check", "model=bert", f"data={reviews}"]
    if damage == "renamed keys":
        weights = load_file(bert / "model.safetensors")
        save_file({f"module.{key}": value for key, value in weights.items()}, folder / "model.safetensors")
    else:
        command.append("model.config.max_position_embeddings=64")

    outcome = safetrain(*command)

    outcome.refused("weights-not-loaded")
    safetrain(*command, *outcome.pasted("weights-not-loaded")).expect(0)


def test_a_half_precision_checkpoint_trains_in_fp32(safetrain, bert, reviews, tmp_path):
    hf.AutoModel.from_pretrained(bert, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")

    outcome = safetrain("model=half", f"model.tokenizer={bert}", f"data={reviews}", "train.precision=bf16").expect(0)

    assert {weight.dtype for weight in outcome.weights.values()} == {torch.float32}


def test_no_kernel_is_fetched_from_the_hub(safetrain, bert, reviews, monkeypatch):
    fetched = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: fetched.append(True))

    safetrain("check", f"model={bert}", f"data={reviews}").expect(0)

    assert fetched == []
    hf.AutoModel.from_pretrained(bert)
    assert fetched, "transformers no longer does this unasked"


def test_adapter_head_moves_the_head_alone(safetrain, bert_classifier, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.tokenised(40))
    before = load_file(bert_classifier / "model.safetensors")

    after = safetrain(f"model={bert_classifier}", f"data={data}", "adapter=head").expect(0).weights

    assert {key for key in before if not torch.equal(before[key], after[key])} == {
        "classifier.weight",
        "classifier.bias",
    }


def test_tables_that_the_architecture_fixes_are_not_trained_and_then_lost(safetrain, marian, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [9, 8, 2], "labels": [7, 6, 2]}])
    settings = [f"data.validation={data}", "train.lr=0.05", "train.precision=fp32"]

    outcome = safetrain(f"model={marian}", f"data={data}", *settings).expect(0)

    exported = hf.AutoModelForSeq2SeqLM.from_pretrained(outcome.folder / "model")
    loss = exported(torch.tensor([[9, 8, 2]]), labels=torch.tensor([[7, 6, 2]])).loss.item()
    assert loss == pytest.approx(outcome.report["metrics"]["validation"]["loss"], abs=1e-5)


def test_a_model_that_cannot_be_probed_says_so_and_keeps_its_stated_limits(safetrain, bert, tmp_path, monkeypatch):
    original = hf.BertModel.forward

    def needs_weights(self, *args, **kwargs):
        assert self.embeddings.word_embeddings.weight.any()
        return original(self, *args, **kwargs)

    monkeypatch.setattr(hf.BertModel, "forward", needs_weights)
    data = rows.tokenised(200)
    data[3]["input_ids"][1] = 64
    command = ["check", f"model={bert}", f"data={rows.write_jsonl(tmp_path / 'a.jsonl', data)}"]

    safetrain(*command).refused("token-id-out-of-range")
    outcome = safetrain(*command, "checks.bad_rows=skip").expect(0)
    assert outcome.finding("limits-unknown")["severity"] == "warning"
    assert outcome.report["checks_not_run"][0]["check"] == "probe of the model's limits"
    assert outcome.report["ranks"][0]["dry_run"] == "passed"


class TestSpecialTokens:
    def test_a_missing_pad_token_is_supplied_and_exported(self, safetrain, reviews, tmp_path):
        models.save(tmp_path / "gpt", hf.GPT2LMHeadModel, models.gpt2_config(), models.tokenizer("$A", pad=None))

        outcome = safetrain("model=gpt", f"data={reviews}").expect(0)

        assert outcome.finding("special-token-mismatch")["severity"] == "note"
        classify, texts = hf.pipeline("text-classification", str(outcome.folder / "model")), ["w1 w5", "w2 w6 w7 w8 w9"]
        alone = [classify(text)[0]["score"] for text in texts]
        assert [each["score"] for each in classify(texts, batch_size=2)] == pytest.approx(alone, abs=1e-6)

    def test_a_pad_token_beyond_the_table_needs_a_resize(self, safetrain, reviews, tmp_path):
        models.save(tmp_path / "gpt", hf.GPT2LMHeadModel, models.gpt2_config(), models.tokenizer("$A", pad="[PAD]"))
        command = ["model=gpt", f"data={reviews}"]

        outcome = safetrain(*command)

        outcome.refused("tokenizer-larger-than-model")
        fixed = safetrain(*command, *outcome.pasted("tokenizer-larger-than-model")).expect(0)
        assert len(fixed.weights["transformer.wte.weight"]) == models.VOCAB + 1

    def test_a_pad_id_that_is_a_word_is_refused(self, safetrain, reviews, tmp_path):
        models.save(tmp_path / "own", hf.BertModel, models.bert_config(pad_token_id=9), models.tokenizer())
        command = ["check", "model=own", f"data={reviews}"]

        outcome = safetrain(*command)

        assert "'w4'" in outcome.refused("special-token-mismatch")["message"]
        assert safetrain(*command, *outcome.pasted("special-token-mismatch")).expect(0).codes == []

    def test_generation_stops_where_the_targets_end(self, safetrain, tmp_path):
        config = models.marian_config(eos_token_id=7, forced_eos_token_id=7)
        models.save(tmp_path / "own", hf.MarianMTModel, config, models.tokenizer("$A </s>"))

        outcome = safetrain("model=own", f"data={rows.write_csv(tmp_path / 'a.csv', rows.pairs(20))}").expect(0)

        generation = json.loads((outcome.folder / "model" / "generation_config.json").read_text())
        assert (generation["eos_token_id"], generation["forced_eos_token_id"]) == (models.END, models.END)
        assert set(outcome.codes) == {"special-token-mismatch"}

    def test_a_start_id_beyond_the_table_is_refused(self, safetrain, marian, tmp_path):
        command = ["check", f"model={marian}", f"data={rows.write_csv(tmp_path / 'a.csv', rows.pairs(20))}"]
        command.append("model.config.decoder_start_token_id=58100")

        outcome = safetrain(*command)

        outcome.refused("special-token-mismatch")
        safetrain(*command, *outcome.pasted("special-token-mismatch")).expect(0)

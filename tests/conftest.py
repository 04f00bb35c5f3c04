import gc
import os
from itertools import count
from pathlib import Path

import pytest
import torch
import transformers as hf
from hypothesis import settings

from safetrain.cli.main import main
from safetrain.commands.preflight.preparation import prepare_rows
from safetrain.config.compose import ConfigFile, compose
from safetrain.config.validate import validate
from safetrain.data.locating.locate import locate
from safetrain.findings import Report
from tests.support import models, rows
from tests.support.outcome import Outcome
from tests.support.ranks import run_ranks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and workers must collect the same names."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    gc.freeze()  # Each dry run collects garbage, and need not walk all that earlier tests have imported to do it.
    if (marker := item.get_closest_marker("gpu")) and torch.cuda.device_count() < marker.kwargs.get("count", 1):
        pytest.skip(f"needs {marker.kwargs.get('count', 1)} CUDA device(s)")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.fixture
def arguments(tmp_path):
    """Adds a new run folder, a private cache and the CPU to a command line, unless it names its own."""
    numbers = count()

    def complete(args):
        args = [str(arg) for arg in args]
        given = dict(arg.split("=", 1) for arg in args if "=" in arg)
        device = os.environ.get("SAFETRAIN_TEST_DEVICE", "cpu")
        usual = {"output_dir": tmp_path / f"run{next(numbers)}", "data.cache_dir": tmp_path / "cache", "device": device}
        added = [f"{key}={value}" for key, value in {**usual, "nproc": 1}.items() if key not in given]
        return [*args, *added], Path(given.get("output_dir", usual["output_dir"]))

    return complete


@pytest.fixture
def safetrain(arguments, capsys):
    """Runs the command in this process."""

    def run(*args):
        argv, folder = arguments(args)
        capsys.readouterr()
        status = main(argv)
        return Outcome(status, "".join(capsys.readouterr()), folder)

    return run


@pytest.fixture
def on_ranks(arguments):
    """Runs the command on two ranks, which must end with one status."""

    def run(*args, prepare=None, ranks=2):
        argv, folder = arguments(args)
        statuses, output = run_ranks(argv, ranks, prepare)
        assert len(set(statuses)) == 1, (statuses, output)
        return Outcome(statuses[0], output, folder)

    return run


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return models.save(folder, hf.BertForPreTraining, models.bert_config(), models.tokenizer(segments=True))


@pytest.fixture(scope="session")
def trainable_bert(tmp_path_factory):
    """An encoder whose weights are large enough to learn an easy task in twenty steps."""
    config = models.bert_config(initializer_range=0.15, num_hidden_layers=1)
    return models.save(tmp_path_factory.mktemp("trainable_bert"), hf.BertModel, config, models.tokenizer())


@pytest.fixture(scope="session")
def bert_classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return models.save(folder, hf.BertForSequenceClassification, models.bert_config(), models.tokenizer())


@pytest.fixture(scope="session")
def roberta(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roberta")
    return models.save(folder, hf.RobertaForMaskedLM, models.roberta_config(), models.tokenizer())


@pytest.fixture(scope="session")
def marian(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marian")
    return models.save(folder, hf.MarianMTModel, models.marian_config(), models.tokenizer("$A </s>"))


@pytest.fixture(scope="session")
def char_bert(tmp_path_factory):
    """An encoder that reads any text, a letter a token."""
    config = models.bert_config(vocab_size=models.LETTERS, max_position_embeddings=64)
    return models.save(tmp_path_factory.mktemp("char_bert"), hf.BertModel, config, models.letters())


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.save(
        tmp_path_factory.mktemp("llama"), hf.LlamaForCausalLM, models.llama_config(), models.letters("<s> $A")
    )


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    processor = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    return models.save(tmp_path_factory.mktemp("vit"), hf.ViTModel, models.vit_config(), processor)


@pytest.fixture(scope="session")
def wav2vec2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wav2vec2")
    return models.save(folder, hf.Wav2Vec2Model, models.wav2vec2_config(), hf.Wav2Vec2FeatureExtractor())


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    config = models.bert_config(num_labels=1, initializer_range=0.2)
    folder = tmp_path_factory.mktemp("cross-encoder")
    return models.save(folder, hf.BertForSequenceClassification, config, models.tokenizer(segments=True))


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return models.save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def ctc(tmp_path_factory):
    return models.save_ctc(tmp_path_factory.mktemp("ctc"))


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return models.save_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture
def reviews(tmp_path):
    return rows.write_csv(tmp_path / "reviews.csv", rows.labelled(60))


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("SAFETRAIN_TEST_DATA")):
        pytest.skip("SAFETRAIN_TEST_DATA is not set")
    return Path(folder)


def _prepare(arguments):
    config = validate(compose(["data.cache_dir=cache", *arguments], ConfigFile()))
    return prepare_rows(config, locate(config.data), Report(), [])


@pytest.fixture
def prepared():
    """The checked rows of a command line, and their task."""

    def prepare(*arguments):
        result = _prepare(["data.validation_fraction=0", *arguments])
        return result.task, result.main

    return prepare


@pytest.fixture
def prepared_splits():
    return lambda *arguments: _prepare(arguments).splits

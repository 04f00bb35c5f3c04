"""The examples, the wheel, and pretrained models on real data."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import transformers as hf
from huggingface_hub import constants

from tests.support.programs import finish

ROOT = Path(__file__).parents[1]
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture
def tiny_bert():
    try:
        hf.AutoModel.from_pretrained(TINY_BERT, use_kernels=False)
    except OSError:
        pytest.skip(f"{TINY_BERT} cannot be downloaded")
    return TINY_BERT


@pytest.mark.slow
def test_a_wheel_holds_every_module_and_config(tmp_path):
    sources = []
    for name in ("safetrain", "configs"):
        copy = shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
        sources += [path.relative_to(tmp_path).as_posix() for path in copy.rglob("*") if path.is_file()]
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)

    status, output = finish([sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", "."])

    assert status == 0, output
    packed = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {name.removeprefix("safetrain/") for name in sources} <= {name.removeprefix("safetrain/") for name in packed}


@pytest.mark.slow
def test_the_readmes_finding_is_what_the_example_prints(tiny_bert, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    environment["HF_HUB_CACHE"] = constants.HF_HUB_CACHE

    status, output = finish([ROOT / "examples" / "find_a_bad_row.sh"], env=environment)

    readme = (ROOT / "README.md").read_text("utf-8")
    assert status == 0, output
    assert readme[readme.index("error[") :].partition("```")[0] in output
    assert output.index("exit status 3") < output.index("finished; model")


@pytest.mark.slow
def test_the_example_config_learns_the_demo(safetrain, tiny_bert):
    outcome = safetrain("--config-dir", ROOT / "examples", "--config-name", "quick").expect(0)

    assert outcome.codes == []
    assert outcome.report["metrics"]["validation"]["accuracy"] > 0.5  # Chance is one in six.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "task", "counts"),
    [
        ("char_bert", "banking77", "classification", (10003, 3080)),
        ("char_bert", "sms_spam", "classification", (5574, 0)),
        ("char_bert", "goemotions", "multilabel", (20000 + 5426, 5427)),
        ("char_bert", "sick data.label=relatedness_score", "regression", (4500 + 500, 4927)),
        ("char_bert", "wnut17", "token_classification", (3394 + 1009, 1287)),
        ("char_bert", "wikitext2 data.split=valid", "masked_lm", (2461, 2891)),
        (TINY_BERT, "xquad", "question_answering", (1190, 0)),
        (
            "marian",
            "ntrex/newstest2019-src.eng.txt data.target_file=DATA/ntrex/newstest2019-ref.deu.txt",
            "seq2seq",
            (1997, 0),
        ),
        ("llama", "gsm8k", "causal_lm", (3000, 1319)),
        ("llama", "chat_messages", "causal_lm", (449 + 50, 0)),
        ("vit", "omniglot", "image_classification", (400, 0)),
        ("wav2vec2", "fsdd data.label_pattern=^(.)_", "audio_classification", (240, 0)),
    ],
)
def test_each_real_data_set_is_read_whole_as_its_task(safetrain, request, real_data, model, data, task, counts):
    model = request.getfixturevalue("tiny_bert" if model == TINY_BERT else model)
    settings = [each.replace("DATA", str(real_data)) for each in f"data=DATA/{data}".split()]

    report = safetrain("prepare", f"model={model}", *settings).expect(0).report

    rows = {split: each["rows"] for split, each in report["splits"].items()}
    assert (report["task"], (rows["train"] + rows["validation"], rows.get("test", 0))) == (task, counts)

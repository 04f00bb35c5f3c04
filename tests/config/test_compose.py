import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safetrain.config.compose import ConfigFile, compose, presets
from safetrain.config.record import identity, to_yaml
from safetrain.config.validate import validate
from safetrain.findings import SafetrainError

NO_FILE = ConfigFile()


def config_of(*arguments, file=NO_FILE):
    return validate(compose(["model=m", "data=d", *arguments] if file is NO_FILE else arguments, file))


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_a_known_key_works_with_or_without_a_plus(plus):
    config = config_of(f"{plus}model=roberta", f"{plus}train.lr=1e-4", f"{plus}model.config.vocab_size=9")

    assert (config.model.name, config.train.lr) == ("FacebookAI/roberta-base", 1e-4)
    assert config.model.config == {"vocab_size": 9}


def test_every_preset_names_a_hub_model():
    expected = "bert distilbert gpt2 longformer marian minilm modernbert roberta smollm2 t5 vit whisper"

    assert " ".join(presets("model")) == expected
    assert all(config_of(f"model={name}").model.name.count("/") == 1 for name in presets("model"))


def test_a_path_beats_a_preset_which_beats_a_hub_id(tmp_path):
    assert config_of("model=someone/roberta").model.name == "someone/roberta"
    (tmp_path / "roberta").mkdir()
    assert config_of("model=roberta").model.name == "roberta"


def test_the_command_line_beats_a_preset():
    assert config_of("data=demo").train.batch_size == 16
    assert config_of("train.batch_size=4", "data=demo").train.batch_size == 4


@pytest.mark.parametrize(
    "name",
    ["données été.csv", "train (1).csv", "a,b.csv", "it's.csv", "${x}.csv", "a\\${x}", "[a]", "{a}", "null", "007",
     "a=b", "back\\", "'q'", "1e3", "true"],
)  # fmt: skip
def test_paths_need_no_quoting(tmp_path, name):
    (tmp_path / name).touch()

    assert config_of(f"data={name}", f"data.validation={name}").data.validation == name
    assert config_of(f"data={name}").data.path == name


@pytest.mark.slow
@given(st.text("ab \\'\",:=[](){}é#*", min_size=1).map(lambda text: f"x{text}"))
def test_text_settings_arrive_as_typed(text):
    assert compose([f"data.prefix={text}"], NO_FILE)["data"]["prefix"] == text


def test_lists_keep_their_items_as_text():
    assert config_of("data.labels=[007,no,très bien]").data.labels == ["007", "no", "très bien"]
    assert config_of("checks.allow=rows-truncated").checks.allow == ["rows-truncated"]


def test_hydras_quotes_and_interpolation_still_work():
    config = config_of("data.prefix='summarize: '", "output_dir=runs/${train.batch_size}")

    assert (config.data.prefix, config.output_dir) == ("summarize: ", "runs/32")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.epoch=2", "did you mean train.epochs?"),
        ("+train.epoch=2", "did you mean train.epochs?"),
        ("batch_size=2", "did you mean train.batch_size?"),
        ("modle=bert", "did you mean model?"),
        ("train={epoch:2}", "did you mean train.epochs?"),
        ("train=2", "train is a group of settings"),
        ("train.batch_size=0", "greater than or equal to 1"),
        ("train.batch_size=true", "a valid integer"),
        ("train.lr=fast", "a valid number, or 'auto'"),
        ("train.lr=nan", "a finite number"),
        ("train.lr=(", "cannot be parsed"),
        ("train.batch_size=1,2", "one value is expected"),
        ("task=clasification", "'classification'"),
        ("checks.allow=[token-id-out-of-range]", "cannot be waived"),
        ("checks.allow=[rows-truncted]", "did you mean rows-truncated?"),
        ("data.encoding=klingon", "is not an encoding"),
        ("data.delimiter=ab", "one character"),
        ("output_dir=${nowhere}", "nowhere"),
        ("model=", "no model is given"),
        ("stray", "key=value"),
    ],
)
def test_a_wrong_setting_gets_its_cause_and_fix(argument, message):
    with pytest.raises(SafetrainError) as caught:
        config_of(argument)

    assert message in str(caught.value)
    assert len(caught.value.report.findings) == 1


def test_a_users_own_config_presets_and_groups(tmp_path):
    for folder in ("model", "experiment"):
        (tmp_path / folder).mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("name: me/mine\nlr: 0.01\n")
    (tmp_path / "experiment" / "long.yaml").write_text("# @package _global_\ntrain:\n  epochs: 9\n")
    (tmp_path / "job.yaml").write_text("model: mine\ndata: demo\ntrain:\n  batch_size: 3\n")
    (tmp_path / "listed.yaml").write_text("defaults:\n  - model: t5\n  - _self_\ndata: d\n")

    config = config_of("+experiment=long", "model.revision=v2", file=ConfigFile(tmp_path, "job"))

    assert (config.model.name, config.model.lr, config.model.revision) == ("me/mine", 0.01, "v2")
    assert (config.train.epochs, config.train.batch_size) == (9, 3)
    assert config_of(file=ConfigFile(tmp_path, "listed")).model.name == "google-t5/t5-small"


def test_a_typo_in_a_config_file_is_refused(tmp_path):
    (tmp_path / "job.yaml").write_text("model: m\ndata: d\ntrain:\n  epoch: 3\n")

    with pytest.raises(SafetrainError, match=r"did you mean train\.epochs"):
        config_of(file=ConfigFile(tmp_path, "job"))


def test_a_recorded_config_composes_to_itself(tmp_path):
    config = config_of("train.lr=1e-5", "data.labels=[no,007,1e3]").updated({"data.prefix": "${not.a.key} "})
    (tmp_path / "saved.yaml").write_text(to_yaml(config))

    assert config_of(file=ConfigFile(tmp_path, "saved")) == config


def test_identity_covers_the_result_but_not_length_or_layout():
    assert identity(config_of("train.epochs=9", "nproc=2", "strategy=ddp", "data=e")) == identity(config_of())
    assert identity(config_of("train.lr=0.1")) != identity(config_of())


def test_an_experiment_file_overrides_presets_and_the_command_line_replaces_them():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/small.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /model: minilm\n  - override /data: imdb\ntrain:\n  epochs: 7\n"
    )
    file = ConfigFile(Path("conf"))

    chosen = compose(["+experiment=small"], file)
    replaced = compose(["+experiment=small", "model=roberta"], file)

    assert (chosen["model"], chosen["train"]["epochs"]) == (compose(["model=minilm"], ConfigFile())["model"], 7)
    assert replaced["model"] == compose(["model=roberta"], ConfigFile())["model"]
    assert replaced["data"] == compose(["data=imdb"], ConfigFile())["data"]


def test_hydras_run_dir_is_the_run_folder_unless_output_dir_is_set():
    Path("own.yaml").write_text("hydra:\n  run:\n    dir: runs/${train.seed}/${now:%Y}\n")

    assert compose(["train.seed=3"], ConfigFile(Path(), "own"))["output_dir"] == f"runs/3/{time.strftime('%Y')}"
    assert compose(["hydra.run.dir=here"], ConfigFile())["output_dir"] == "here"
    assert compose(["hydra.run.dir=here", "output_dir=there"], ConfigFile())["output_dir"] == "there"
    assert compose(["hydra.job.name=x"], ConfigFile())["output_dir"] is None

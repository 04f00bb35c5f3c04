"""What safetrain prints to be pasted goes through a real shell, and then through its own parser."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from safetrain.cli.main import main
from safetrain.config.compose import ConfigFile, compose
from safetrain.findings.commands import command, override
from safetrain.findings.text import printable
from tests.support import rows
from tests.support.shell import split_by_shell

PARTS = [*"a '\"\\$[]{},=:*?!~#;`\n\t\x1b\u2028é", "${oc.env:HOME}", "$(touch X)", "null", "???", "\\${", "choice("]
texts = st.lists(st.sampled_from(PARTS), min_size=1, max_size=5).map("".join)
AWKWARD = ["${oc.env:HOME}", "[a]", "null", "???", "'a'", "a;touch X;", "\\", "a\\", "{a}", "007", "true", " a "]


def pasted(*printed):
    line = " ".join(printed)
    assert printable(line) == line
    return compose(["model=m", "data=d", *split_by_shell(line)], ConfigFile())["data"]


@pytest.mark.slow
@settings(max_examples=40)
@given(texts, texts, st.lists(texts, min_size=1, max_size=3))
@example("a", "b", AWKWARD)
def test_a_printed_setting_gives_its_value_back(column, prefix, columns):
    data = pasted(override("data.text", column), override("data.prefix", prefix), override("data.label", columns))

    assert (data["text"], data["prefix"], data["label"]) == (column, prefix, columns)
    assert not Path("X").exists()


@pytest.mark.parametrize("text", AWKWARD)
def test_text_that_means_something_to_hydra_stays_text(text):
    assert pasted(override("data.text", text))["text"] == text


@given(st.lists(texts, max_size=4))
def test_a_printed_command_gives_its_arguments_back(arguments):
    assert split_by_shell(printable(command(arguments))) == ["safetrain", *arguments]


def test_a_file_name_that_is_not_utf8_survives():
    name = os.fsdecode(b"caf\xe9.csv")

    assert split_by_shell(printable(override("data", name))) == [f"data={name}"]


def test_hints_about_paths_run_nothing(capsys, safetrain, reviews):
    Path("a;touch X;.csv").touch()
    Path("r$(touch X)/model").mkdir(parents=True)

    main(["a;touch X;.csv"])
    outputs = [capsys.readouterr().err, safetrain("model=r$(touch X)", f"data={reviews}").output]

    hints = [split_by_shell(re.search(r"did you mean (.*)\?", output)[1]) for output in outputs]
    assert hints == [["data=a;touch X;.csv"], ["model=r$(touch X)/model"]]
    assert not Path("X").exists()


@pytest.mark.parametrize("name", ["${oc.env:SECRET}", "[a]", "null"])
def test_the_fix_for_an_oddly_named_column_works(safetrain, bert, monkeypatch, name):
    monkeypatch.setenv("SECRET", "hunter2")
    table = [{"text": row["text"], name: row["label"], "other": row["label"]} for row in rows.labelled(30)]
    job = ["prepare", f"model={bert}", f"data={rows.write_csv(Path('t.csv'), table)}"]

    fixed = safetrain(*job, *safetrain(*job).pasted("missing-column")).expect(0)

    assert f"label = {name}" in fixed.output
    assert subprocess.run(["grep", "-rq", "hunter2", fixed.folder], check=False).returncode == 1

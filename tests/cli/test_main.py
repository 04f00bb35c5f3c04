import subprocess
import sys

import pytest
import yaml

from safetrain.cli.main import main
from safetrain.findings.codes import codes

_REPORT_IMPORTS = """
import sys
from safetrain.cli.main import main
status = main(sys.argv[1:])
print(status, sorted({"torch", "transformers", "pyarrow", "numpy"} & set(sys.modules)))
"""


@pytest.mark.parametrize(
    ("argv", "status", "text"),
    [
        (["--help"], 0, "safetrain explain [CODE]"),
        (["explain", "sequence-too-long"], 0, "device-side assert"),
        (["+model=roberta", "data=demo", "+train.epoch=2"], 2, "did you mean train.epochs?"),
        (["+model=roberta", "data=absent.csv"], 2, "data=absent.csv: no such file or folder"),
    ],
)
def test_quick_answers_import_nothing_heavy(argv, status, text, tmp_path):
    done = subprocess.run([sys.executable, "-c", _REPORT_IMPORTS, *argv], capture_output=True, text=True, timeout=60)

    assert done.stdout.splitlines()[-1] == f"{status} []"
    assert text in " ".join((done.stdout + done.stderr).split())
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_explain_lists_and_explains_every_code(capsys):
    assert main(["explain"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(codes())
    assert main(["explain", *codes(), "error[empty-data]:"]) == 0
    assert capsys.readouterr().out.count("\nfix: ") == len(codes()) + 1


@pytest.mark.parametrize(
    ("argv", "text"),
    [
        (["explain", "sequence-to-long"], "did you mean sequence-too-long?"),
        (["chek", "model=bert"], "did you mean check?"),
        (["--epochs", "3"], "settings are written key=value"),
        (["data=demo"], "no model is given"),
        (["model=bert", "data=reviws.csv"], "did you mean data=reviews.csv?"),
        (["model=bert", "data=."], "several files that could be meant: other.csv, reviews.csv"),
        (["--config-dir", "nowhere"], "does not exist"),
        (["--config-name", "nothing"], "nothing"),
    ],
)
def test_a_wrong_command_is_status_2(argv, text, capsys, reviews):
    reviews.with_name("other.csv").touch()

    assert main(argv) == 2
    assert text in capsys.readouterr().err


def test_hydras_flags_print_the_config(capsys):
    assert main(["+model=t5", "--cfg", "job", "train.lr=0.5"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["model"]["name"], shown["train"]["lr"], shown["data"]["path"]) == ("google-t5/t5-small", 0.5, "???")
    assert main(["--cfg", "job", "--package", "train.batch_size"]) == 0
    assert capsys.readouterr().out == "32\n"
    assert main(["--cfg", "hydra"]) == 0
    assert "sweeper" in capsys.readouterr().out

"""The commands of the README, the tutorial and the recipes, on tiny models.

A `console` block has commands after `$`, each followed by what it prints. A `python` block is a file if its first line
is a comment with the file's name, and is run otherwise.
"""

import json
import os
import re
import runpy
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from safetrain.cli.main import main
from safetrain.config.keys import keys
from tests.support import jobs, rows
from tests.support.programs import finish
from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FINDING = re.compile(r"(?m)^(?:error|warning|note)\[[\w-]+\]")


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text("utf-8"))


def commands(block):
    """Yields each command with the output that is shown for it."""
    for each in re.split(r"(?m)^\$ ", block.replace("\\\n", ""))[1:]:
        command, _, shown = each.partition("\n")
        yield command, shown


TAUGHT = [page for page in PAGES if any(language == "console" for language, _ in blocks(page))]


@dataclass
class Reader:
    """Does what a page says. safetrain runs in this process, and two ranks stand for any more."""

    capfd: pytest.CaptureFixture

    def type(self, command):
        words = shlex.split(command, comments=True)
        if words[0] == "sbatch":
            script = next(word for word in words if word.endswith(".sbatch"))
            assert (ROOT / "launch" / script).exists()  # The script itself is tested with the other launchers.
            return self.on_two_ranks(words[words.index(script) + 1 :])
        if words[0] != "safetrain":
            return finish(["bash", "-c", command])
        if any(re.fullmatch("nproc=[2-9]", word) for word in words):
            return self.on_two_ranks([word for word in words[1:] if not word.startswith("nproc=")])
        return main(words[1:]), "".join(self.capfd.readouterr())

    def on_two_ranks(self, settings):
        statuses, output = run_ranks(settings, 2)
        return max(statuses), output

    def follow(self, language, block):
        if language == "json":
            json.loads(block)
        elif language == "python" and re.match(r"# \w+\.py\n", block):
            Path(block.split()[1]).write_text(block)
        elif language == "python":
            exec(block, {})
        for command, shown in commands(block) if language == "console" else ():
            status, output = self.type(command)
            assert status == (3 if "error[" in shown else 0), (command, output)
            assert set(FINDING.findall(shown)) <= set(FINDING.findall(output)), (command, output)


@pytest.fixture
def reader(char_bert, llama, monkeypatch, tmp_path, capfd):
    # A path beats a preset and a hub id, so tiny models can stand in for the pretrained ones.
    encoders = ["minilm", "roberta", "sentence-transformers/all-MiniLM-L6-v2"]
    decoders = ["smollm2", "Qwen/Qwen2.5-7B-Instruct"]
    for name, folder in (dict.fromkeys(encoders, char_bert) | dict.fromkeys(decoders, llama)).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(folder)
    tables = {
        "train.csv": rows.labelled(40),
        "test.csv": rows.labelled(9, seed=1),
        "january.csv": rows.labelled(30, ("ham", "spam")),
        "february.csv": rows.labelled(30, seed=1),
        "old-classes.csv": rows.labelled(12, ("ham", "spam"), seed=2),
        "tickets.csv": [{"text": row["text"], "days": len(row["label"])} for row in rows.labelled(30)],
        "chats.jsonl": jobs.chats(20),
        "preferences.jsonl": jobs.preferences(20),
        "queries.jsonl": jobs.queries(30),
    }
    for name, table in tables.items():
        (rows.write_csv if name.endswith(".csv") else rows.write_jsonl)(Path(name), table)
    script = next(block for language, block in blocks(ROOT / "docs/recipes/guard.md") if language == "python")
    Path("train.py").write_text(script.replace('row["stars"]', 'row["stars"] - 1'))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return Reader(capfd)


@pytest.mark.slow
@pytest.mark.parametrize("page", TAUGHT, ids=lambda page: page.stem)
def test_a_pages_commands_end_as_it_shows(reader, page):
    for language, block in blocks(page):
        reader.follow(language, block)

    assert list(Path().glob("**/report.json")) or Path("out/checkpoint-5").exists()


def test_the_tutorial_and_every_recipe_have_commands():
    assert {ROOT / "docs/tutorial.md", ROOT / "docs/errors.md", *ROOT.glob("docs/recipes/*.md")} <= set(TAUGHT)


def test_every_setting_that_a_lesson_suggests_exists():
    for page in TAUGHT:
        for key in re.findall(r"(?<![\w./-])([a-z]+\.[a-z_]+)=", page.read_text("utf-8")):
            assert key in keys(), (page, key)


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, "run `make docs`"


def test_the_manuals_links_lead_somewhere():
    for page in {*ROOT.glob("*.md"), *PAGES}:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"(?m)^#+ (.+)$", target.read_text("utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], page

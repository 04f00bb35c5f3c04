"""What a command left behind."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import yaml
from safetensors.torch import load_file


@dataclass
class Outcome:
    status: int
    output: str
    folder: Path

    def expect(self, status):
        assert self.status == status, self.output
        assert status == 1 or "Traceback" not in self.output, self.output
        assert "no intervals or baselines" not in self.output, self.output
        return self

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def config(self):
        return yaml.safe_load((self.folder / "config.yaml").read_text())

    @property
    def weights(self):
        return load_file(self.model / "model.safetensors")

    @property
    def adapter_weights(self):
        return load_file(self.model / "adapter_model.safetensors")

    @property
    def model(self):
        return self.folder / "model"

    @property
    def codes(self):
        return [finding["code"] for finding in self.report["findings"]]

    @property
    def steps(self):
        return [line for line in self.lines("metrics.jsonl") if "split" not in line]

    @property
    def predictions(self):
        return self.lines("predictions.jsonl")

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def finding(self, code):
        found = [finding for finding in self.report["findings"] if finding["code"] == code]
        assert len(found) == 1, self.output
        return found[0]

    def refused(self, code):
        """The finding that stopped the run before step 1."""
        self.expect(3)
        assert self.report["status"] == "refused"
        assert not (self.folder / "metrics.jsonl").exists()
        assert not (self.folder / "model").exists()
        assert f"[{code}]" in self.output
        return self.finding(code)

    def pasted(self, code):
        """The settings with which the printed fix of a finding begins, as a shell would split them."""
        fix = re.search(rf"\[{code}\].*?\n  fix: ([^\n]*)", self.output, re.DOTALL)[1]
        settings = re.match(r"([\w.]+=('[^']*'|[^\s,]+) ?)+", fix)
        assert settings, f"the fix begins with no setting: {fix}"
        return shlex.split(settings[0])

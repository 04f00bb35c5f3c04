"""What a run says. Findings go to standard error and the rest to standard output, always as plain text."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from safetrain.findings import Finding
from safetrain.findings.text import printable, render

_STYLES = {"note": "bold cyan", "warning": "bold yellow", "error": "bold red"}


class Terminal:
    def __init__(self) -> None:
        self.out = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
        self._err = Console(soft_wrap=True, markup=False, highlight=False, emoji=False, stderr=True)

    def say(self, line: str) -> None:
        self.out.print(Text(printable(line)))

    def table(self, rows: Iterable[tuple[str, str]]) -> None:
        for label, text in rows:
            self.out.print(Text.assemble((f"{label:>10}", "bold"), "  ", printable(text)))

    def findings(self, findings: Iterable[Finding]) -> None:
        """Errors come last, where the eye lands."""
        for finding in sorted(findings, key=lambda finding: list(_STYLES).index(finding.severity)):
            text = Text(render(finding))
            text.stylize(_STYLES[finding.severity], 0, len(f"{finding.severity}[{finding.code}]"))
            self._err.print(text)

    def complain(self, text: str) -> None:
        self._err.print(Text("\n".join(printable(line) for line in text.splitlines())))

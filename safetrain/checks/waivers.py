"""The user's say in how much a finding weighs."""

from dataclasses import replace

from safetrain.config.schema import ChecksConfig
from safetrain.findings import Finding


def waive(finding: Finding, checks: ChecksConfig) -> Finding:
    if finding.code in checks.allow and finding.severity != "note":
        return replace(finding, severity="note", message=f"{finding.message} (allowed)", fix="")
    return finding


def refuses(finding: Finding, checks: ChecksConfig) -> bool:
    return finding.severity in ("error", checks.fail_on)

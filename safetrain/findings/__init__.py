"""Findings as data: what is wrong, where, why, and what fixes it."""

from safetrain.findings.finding import Example, Finding, Severity, merge
from safetrain.findings.report import Report, SafetrainError, refusal, usage_error

__all__ = ["Example", "Finding", "Report", "SafetrainError", "Severity", "merge", "refusal", "usage_error"]

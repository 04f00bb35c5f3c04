"""The columns of rows that arrive already tokenised."""

from safetrain.data.columns import Role, holds_lists
from safetrain.data.source import Source
from safetrain.findings import Example, Finding, refusal
from safetrain.findings.text import listed, nearest

# Tokenizers and `datasets` leave these behind, and no model is meant to get them.
BY_PRODUCTS = ("special_tokens_mask", "offset_mapping", "word_ids", "overflow_to_sample_mapping", "length")
_USUAL_INPUTS = ("attention_mask", "token_type_ids")


def input_roles(source: Source, accepted: list[str]) -> dict[str, Role]:
    """Every column of integers or lists of them that the model's forward takes by name."""
    if "input_ids" not in source.columns:
        message = f"{source.file} has no input_ids, and the training rows are tokenised"
        raise refusal("missing-column", message, "tokenise every split, or none", f"it has {listed(source.columns)}")
    roles = {"input_ids": Role(("input_ids",), "integers")}
    for name in accepted:
        if name in source.columns and (name in _USUAL_INPUTS or holds_lists(source, name, int)):
            roles[name] = Role((name,), "integers" if source.sample(name) else "absent")
        elif name in source.columns and all(type(cell) is int for cell in source.sample(name)) and source.sample(name):
            roles[name] = Role((name,), "integer")
        elif name in _USUAL_INPUTS:
            roles[name] = Role((name,), "absent")
    return roles


def unused_columns(source: Source, roles: dict[str, Role], accepted: list[str]) -> list[Finding]:
    """Columns that look as if they were meant for the model. An id or the original text does not."""
    used = {column for role in roles.values() for column in role.columns}
    absent = [name for name in accepted if name not in source.columns and name not in ("use_cache", "cache")]
    findings = []
    for column in source.columns:
        if column in used or column in BY_PRODUCTS or any(isinstance(cell, str) for cell in source.sample(column)[:1]):
            continue
        guess = nearest(column, absent, cutoff=0.75)
        if guess or column in accepted or column.endswith(("label", "labels")) or holds_lists(source, column, int):
            fix = (
                f"rename it if it is meant to be {guess}" if guess else "checks.allow=[unused-column] if that is meant"
            )
            where = Example(file=source.file, column=column)
            message = f"the column {column} never reaches the model"
            findings.append(Finding("unused-column", "warning", message, fix, examples=(where,)))
    return findings

# The tools come from the project's own environment, at the pinned versions: run `make install` first.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, import-linter and mypy
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false

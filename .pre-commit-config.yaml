# The hooks call the tools that `make install` puts into .venv, so their versions are those of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: lint
        name: make lint
        entry: make lint
        language: system
        files: \.(py|toml)$
        pass_filenames: false

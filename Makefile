PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-lowest lint

demo: .venv/installed
	$(BIN)/micl demo

test: .venv/installed
	$(BIN)/pytest -m "not slow"

# The slow tests also need Chromium and SLURM, which .ci/run installs.
test-slow: .venv/installed
	$(BIN)/pytest -m slow

# The quick tests, with every dependency at its lower bound.
test-lowest: .venv-lowest/installed
	$(MAKE) test BIN=.venv-lowest/bin --old-file=.venv/installed

lint: .venv/installed
	$(BIN)/ruff check . $(shell grep -rlI '^\#!.*python' tools)
	$(BIN)/ruff format --check . $(shell grep -rlI '^\#!.*python' tools)
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	sed -nE 's/^ +"([a-z0-9-]+)>=([0-9a-z.]+).*/\1==\2/p' pyproject.toml > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet uv  # pip backtracks for minutes on these constraints.
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --constraint .venv-lowest/constraints.txt --editable ".[test]"
	touch $@

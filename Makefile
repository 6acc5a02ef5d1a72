PYTHON ?= python3
BIN := .venv/bin

.PHONY: schemas demo test lint

demo: .venv/ready
	$(BIN)/nnprec init > .venv/net.yaml
	$(BIN)/nnprec analyze .venv/net.yaml

test: lint
	$(BIN)/pytest -q -n auto

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: .venv/ready
	$(BIN)/python -m nnprec.report.schemas docs/schemas

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin

.PHONY: accuracy schemas demo test lint

demo: .venv/runs
	$(BIN)/nnprec init > .venv/net.yaml
	$(BIN)/nnprec analyze .venv/net.yaml

test: lint
	$(BIN)/pytest -q -n auto --dist worksteal

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accuracy: .venv/ready
	$(BIN)/python -m benchmarks.accuracy

.PHONY: differential
differential: .venv/ready
	$(BIN)/python -m benchmarks.differential

schemas: .venv/ready
	$(BIN)/python -m nnprec.report.schemas docs/schemas

.venv/runs: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[all]"
	touch $@

.venv/ready: .venv/runs
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.PHONY: test-lowest
test-lowest: .venv-lowest/ready
	NUMBA_CACHE_DIR="$(CURDIR)/.venv-lowest/kernels" .venv-lowest/bin/pytest -q -n auto --dist worksteal

# Each `name>=version` of pyproject.toml becomes `name==version`.
.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	grep -oE '[[:alnum:]_.-]+>=[0-9.]+' $< | sed 's/>=/==/' > $(@D)/floors.txt
	.venv-lowest/bin/pip install --quiet --constraint $(@D)/floors.txt --editable ".[dev]"
	touch $@

.PHONY: models validate
models: .venv-validate/ready
	.venv-validate/bin/python -m benchmarks.models

.PHONY: bench
bench: .venv-validate/ready
	.venv-validate/bin/python -m benchmarks

validate: .venv-validate/ready
	.venv-validate/bin/python -m benchmarks.validate $(PARTS)

.venv-validate/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-validate
	.venv-validate/bin/pip install --quiet --editable ".[all,cluster,gguf,quantised]" -r benchmarks/requirements.txt
	touch $@

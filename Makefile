# Each target sets up what it needs in .venv. ARGS goes to the command: make demo ARGS=convnext_tiny

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_EXTRAS := $(shell test "$$(uname -s)" = Linux && echo bench,cuda || echo bench)

.PHONY: demo test lint docs package

demo: $(VENV)/.demo
	$(BIN)/polykern compare $(ARGS)

# Idle OpenMP and BLAS threads would otherwise spin on the cores that the other worker needs.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# Without ARGS every test runs again, on the oldest dependencies.
package: $(VENV)/.dev
	$(BIN)/python tools/check_package.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("polykern needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable '.[$(DEMO_EXTRAS)]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/.demo

# Each target first builds what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TESTS ?= tests

.PHONY: demo test studies lint docs benchmark
.SECONDARY:

demo: $(VENV)/.has-plot
	$(BIN)/python examples/simulated.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(TESTS)

studies:
	$(MAKE) test TESTS=benchmarks/studies

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --quiet

benchmark: benchmark-kernels

# The newest JAX needs Python 3.12 or newer, so these have an environment of their own.
benchmark-%:
	$(MAKE) .venv-newest/.has-benchmark VENV=.venv-newest PYTHON="$$(.ci/newest-python || echo $(PYTHON))"
	.venv-newest/bin/python -W ignore -m benchmarks.$* $(OPTIONS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# Each target sets up .venv with what it needs. PYTHON picks the interpreter, 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-code test-docs test-wheel test-install test-oldest lint docs notebooks bench clean

demo: $(VENV)/has-demo
	$(BIN)/python tutorials/quickstart.py

# Side by side, as the site's examples run on one core.
test: $(VENV)/has-test $(VENV)/has-docs
	$(MAKE) --jobs=2 test-code test-docs

# TESTS narrows the run to some files.
test-code: $(VENV)/has-test
	$(BIN)/pytest --numprocesses auto --dist worksteal --quick-compile $(TESTS)
	$(BIN)/pytest --numprocesses auto --dist worksteal -m optimised $(TESTS)

test-docs: docs
	$(BIN)/sphinx-build -M doctest docs docs/_build --fail-on-warning

# These three install into clean, temporary environments, and run the README's example there.
test-wheel:
	$(PYTHON) tests/installation.py wheel

test-install:
	$(PYTHON) tests/installation.py wheel sdist git

# Needs Python 3.11 or 3.12, for which the oldest dependencies were built.
test-oldest:
	$(PYTHON) tests/installation.py oldest

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-docs
	$(BIN)/sphinx-build -M html docs docs/_build --fresh-env --fail-on-warning

notebooks: $(VENV)/has-notebooks
	$(BIN)/jupyter lab tutorials

# ARGS picks workloads and options: make bench ARGS="small ols", or ARGS=--help.
# The two OpenBLAS settings would slow the peers.
bench: $(VENV)/has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf docs/_build .cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

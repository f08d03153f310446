# Each target sets up .venv with what it needs. PYTHON picks the interpreter, 3.14 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWER_PYTHONS ?= python3.15 $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[5-9]*/bin/python
# The tests give each core a process, and BLAS's own threads would then only wait for each other.
ONE_THREAD := OPENBLAS_NUM_THREADS=1
PYTEST := $(ONE_THREAD) $(BIN)/pytest --numprocesses auto --dist worksteal

.PHONY: demo test test-full test-code test-slow test-docs test-sweep test-newer
.PHONY: test-wheel test-install test-oldest lint docs notebooks bench clean

demo: $(VENV)/has-demo
	$(BIN)/python tutorials/quickstart.py

# Side by side, as the site's examples run on one core.
test: $(VENV)/has-test $(VENV)/has-docs
	$(MAKE) --jobs=2 test-code test-docs

test-full: test
	$(MAKE) --jobs=2 test-slow docs
	$(MAKE) test-sweep test-newer

# TESTS narrows these two to some files.
test-code: $(VENV)/has-test
	$(PYTEST) --quick-compile -m "not slow" $(TESTS)

# pytest's status is 5 if the files hold no test of that kind.
test-slow: $(VENV)/has-test
	$(PYTEST) --quick-compile -m slow $(TESTS) || [ $$? = 5 ]
	$(PYTEST) -m optimised $(TESTS) || [ $$? = 5 ]

# A folder of its own, or `make docs` would share pages whose notebooks and drawings were not run.
test-docs: $(VENV)/has-docs
	$(ONE_THREAD) $(BIN)/sphinx-build -M doctest docs docs/_build/examples --fail-on-warning -D nb_execution_mode=off -D render_drawings=0

test-sweep: $(VENV)/has-test
	printf '%s\n' "0 10000" "10000 20000" | $(ONE_THREAD) xargs -L 1 -P 2 $(BIN)/python tests/sweep.py

# The benchmark's peers hold back Python and NumPy, so the core's tests run on the newest too.
test-newer: | $(BIN)/python
	@current=$$($(BIN)/python -c "import sys; print(sys.version_info[:2])"); \
	for python in $(NEWER_PYTHONS); do \
	  if "$$python" -c "import sys; sys.exit(sys.version_info[:2] <= $$current)" 2>/dev/null; then \
	    exec $(MAKE) VENV=.venv-newer PYTHON="$$python" test-code TESTS=tests/core; \
	  fi; \
	done; \
	echo "No newer Python was found, so the core ran on $$current alone."

# These three install into clean, temporary environments, and run the README's example there.
test-wheel:
	$(PYTHON) tests/installation.py wheel

test-install:
	$(PYTHON) tests/installation.py wheel sdist git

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

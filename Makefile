PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check test-oldest-numba benchmark

demo: .venv/installed
	$(BIN)/python scenarios/demo.py

test: .venv/ready
	$(BIN)/pytest -q -n 2

test-oldest-numba: .venv/ready
	$(BIN)/pip install -q --upgrade --no-deps --target .venv/oldest-numba -r tests/oldest-numba.txt
	PYTHONPATH=$(CURDIR)/.venv/oldest-numba NUMBA_CACHE_DIR=$(CURDIR)/.venv/oldest-numba/cache \
		$(BIN)/pytest -q -n 2 --dist loadfile tests/jit tests/online/test_actions.py tests/policies/test_search.py

benchmark:
	$(PYTHON) tools/benchmark.py
	.peers/bin/python tools/benchmarks/learning.py

check: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# What running needs, at the versions that are tested.
.venv/installed: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install -q --constraint requirements-dev.txt -e .
	touch $@

# The same, with the service and the tools for development.
.venv/ready: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[serve]"
	touch .venv/installed $@

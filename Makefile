PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check test-oldest-numba benchmark

demo: .venv/ready
	$(BIN)/banditsim run scenarios/demo.toml --out results/demo --overwrite

test: .venv/ready
	$(BIN)/pytest -q -n 2

test-oldest-numba: .venv/ready
	$(BIN)/pip install -q --upgrade --no-deps --target .venv/oldest-numba -r tests/oldest-numba.txt
	PYTHONPATH=.venv/oldest-numba NUMBA_CACHE_DIR=.venv/oldest-numba/cache $(BIN)/pytest -q -n 2 --dist loadfile \
		tests/jit tests/online/test_actions.py tests/policies/test_search.py

benchmark:
	$(PYTHON) tools/benchmark.py
	.peers/bin/python tools/benchmarks/learning.py

check: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[serve]"
	touch $@

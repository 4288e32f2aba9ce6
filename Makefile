PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check

demo: .venv/ready
	$(BIN)/banditsim run scenarios/demo.toml --out results/demo --overwrite

test: .venv/ready
	$(BIN)/pytest -q -n 2

check: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[serve]"
	touch $@

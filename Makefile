PYTHON ?= python3
BIN := .venv/bin

.PHONY: benchmark demo test stress lint

demo: .venv/installed
	$(BIN)/sparsa bench $(if $(FILE),"$(FILE)")
	@echo
	$(BIN)/sparsa tune $(if $(FILE),"$(FILE)") --width 64 --seconds 4

test: lint
	$(BIN)/python -m compileall -q src  # tests start many processes, and some environments write no bytecode
	$(BIN)/pytest -n 2

stress: .venv/installed-for-development
	STRESS=full $(BIN)/pytest tests/stress

benchmark: .venv/installed-for-development
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/python benchmarks/run.py $(if $(DATA),--data "$(DATA)")

lint: .venv/installed-for-development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-for-development: requirements-dev.txt .venv/installed
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

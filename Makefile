PYTHON ?= python3
BIN := .venv/bin

# Tests start many processes. Each module is compiled when it is first imported, and never again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: benchmark demo test test-arm test-windows pytest stress lint

demo: .venv/installed
	$(BIN)/sparsa bench $(if $(FILE),"$(FILE)")
	@echo
	$(BIN)/sparsa tune $(if $(FILE),"$(FILE)") --width 64 --seconds 4

test: .venv/installed-for-development
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: .venv/installed-for-development
	$(BIN)/pytest -n 2 --dist worksteal

# Under QEMU and Wine. ARGS go to pytest, as in `make test-arm ARGS="tests/system -x"`.
test-arm: | $(BIN)/pip
	$(BIN)/python tests/emulation.py arm $(ARGS)

test-windows: | $(BIN)/pip
	$(BIN)/python tests/emulation.py windows $(ARGS)

stress: .venv/installed-for-development
	STRESS=full $(BIN)/pytest tests/stress
	STRESS=full $(BIN)/pytest -n 2 --dist worksteal --ignore tests/stress -k drawn
	STRESS=full SPARSA_OPTIMIZE=always $(BIN)/pytest -n 2 --dist worksteal --ignore tests/stress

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
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-for-development: requirements-dev.txt .venv/installed
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@

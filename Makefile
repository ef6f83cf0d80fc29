PYTHON ?= python3
BIN := .venv/bin

.PHONY: bench test lint

bench: .venv/installed
	$(BIN)/raymesh bench $(ARGS)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q raymesh  # Or PYTHONDONTWRITEBYTECODE slows every actor's start.
	touch $@

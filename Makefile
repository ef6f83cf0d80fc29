PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --no-loadscope-reorder

.PHONY: bench quick-benchmarks gpu-check quick quick-uvloop test lint compiled

bench: compiled
	$(BIN)/raymesh bench $(ARGS)

# Every benchmark at tiny sizes, to show that it still runs.
quick-benchmarks: compiled
	$(BIN)/python -m benchmarks --quick $(ARGS)

# In your own environment if there is no .venv, since that has the torch that fits your GPUs.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/_gpu_check.py $(ARGS)

quick: compiled
	$(PYTEST) --dist loadscope -m 'not cluster and not slow' $(ARGS)

quick-uvloop: compiled
	$(PYTEST) --dist loadscope -m 'not cluster and not slow' --uvloop $(ARGS)

test: compiled
	$(PYTEST) --dist loadgroup $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Or, under PYTHONDONTWRITEBYTECODE, every actor compiles each edited file as it starts.
compiled: .venv/installed
	@$(BIN)/python -m compileall -q raymesh

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

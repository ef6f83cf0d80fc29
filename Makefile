PYTHON ?= python3
BIN := .venv/bin
STACKS := .venv-stacks/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --no-loadscope-reorder

.PHONY: bench quick-benchmarks gpu-check quick quick-uvloop test test-stacks lint compiled

bench: compiled
	$(BIN)/raymesh bench $(ARGS)

# Every benchmark at tiny sizes, to show that it still runs.
quick-benchmarks: compiled
	$(BIN)/python -m benchmarks --quick $(ARGS)

# In your own environment if there is no .venv, since that has the torch that fits your GPUs.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/_gpu_check.py $(ARGS)

# One process more than there are cores, since these tests often wait.
quick: compiled
	$(PYTEST) --numprocesses 3 --dist loadscope -m 'not cluster and not slow' $(ARGS)

quick-uvloop: compiled
	$(PYTEST) --dist loadscope -m 'not cluster and not slow' --uvloop $(ARGS)

test: compiled
	$(PYTEST) --dist loadgroup $(ARGS)

# With the real vLLM and trainers, on the CPU.
test-stacks: .venv-stacks/installed
	@$(STACKS)/python -m compileall -q raymesh
	$(STACKS)/pytest --numprocesses 2 --dist loadfile --timeout 900 tests/stacks $(ARGS)
	$(if $(ARGS),,$(STACKS)/python -m benchmarks --quick vllm_update trainers)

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

.venv-stacks/installed: pyproject.toml tests/stacks/requirements.txt tests/stacks/plugin/pyproject.toml
	$(PYTHON) -m venv .venv-stacks
	$(STACKS)/pip install --quiet --no-deps --requirement tests/stacks/requirements.txt
	$(STACKS)/pip install --quiet --no-deps --editable . --editable tests/stacks/plugin
	touch $@

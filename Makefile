# Each target sets up what it needs in .venv. To choose the interpreter: make demo PYTHON=python3.13

VENV := .venv
BIN := $(VENV)/bin
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
CUDA := $(shell nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12' && echo cuda12 || echo cuda)
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo $(VENV)/installed-$(CUDA))
WORKERS := -n auto --dist worksteal

.PHONY: demo test test-full test-peers lint bench
.NOTPARALLEL:

demo: $(VENV)/installed $(GPU)
	$(BIN)/parigrad train $(ARGS)

test: $(VENV)/installed-dev $(GPU)
	$(BIN)/python -m pytest $(WORKERS) $(ARGS)

test-full: $(VENV)/installed-dev $(GPU)
	PARIGRAD_TEST_FULL=1 $(BIN)/python -m pytest $(WORKERS) $(ARGS)

test-peers: $(VENV)/installed-dev $(VENV)/installed-peers $(GPU)
	$(BIN)/python -m pytest $(WORKERS) tests/peers $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-peers $(GPU)
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.11 or later is needed. Install it, or name it: make PYTHON=/path/to/python)) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

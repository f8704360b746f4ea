PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L 2>/dev/null)
# With a GPU, the release of torch that the kernels are tested on. Without, one that spares the CUDA libraries where
# the index offers its CPU build.
TORCH ?= $(if $(GPU),torch==2.11.0,torch==2.13.0)
# Some tests measure a GPU's memory, and need it to themselves.
JOBS ?= $(if $(GPU),0,2)
PARALLEL := --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
# What check-install installs from: wheel or git.
FROM ?= wheel

.PHONY: env test test-slow lint demo soak check-install check-floors check-deploy

env: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(wildcard setup.py kernels/cpu/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

test: env
	$(BIN)/pytest $(PARALLEL) -m 'not slow'

test-slow: env
	$(BIN)/pytest $(PARALLEL) -m slow

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: env
	$(BIN)/python examples/demo.py

soak: env
	$(BIN)/python -m tests.soak

check-install:
	tests/install/check_install.sh $(FROM) $(PYTHON) '$(TORCH)'

check-floors:
	tests/install/check_floors.sh $(PYTHON) $(PARALLEL)

check-deploy: env
	deploy/check.sh $(BIN)/python

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet
INSTALL := $(PIP_INSTALL) --constraint constraints.txt
# By default a file with few tests goes last, and that is the longest one, Ray's.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# TorchRL requires an older tensordict, so both go into a directory that only the peer's processes import from.
TORCHRL_DIRECTORY := $(VENV)/torchrl
TORCHRL_PACKAGES := torchrl==0.15.1 tensordict==0.16.2 hoptorch==0.1.4 pyvers==0.2.3

.PHONY: demo test test-with-torchrl lint docs

demo: $(VENV)/installed
	$(BIN)/rollick train ppo CartPole-v1

test: lint
	$(PYTEST)

# The tests as a user who has TorchRL installed runs rollick: on tensordict 0.16.
test-with-torchrl: $(VENV)/installed-dev
	PYTHONPATH=$(abspath $(TORCHRL_DIRECTORY)) $(PYTEST)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

# --clear, because a virtual environment made by another Python version cannot be reused.
$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("rollick needs Python 3.14 or later. Pass one, as in: make PYTHON=python3.14")'
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# Most of the extras' modules are never imported, so compiling them all would only take time.
$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --no-compile --no-warn-conflicts --editable '.[dev]'
	$(INSTALL) --no-deps dm_control envpool
	$(PIP_INSTALL) --no-deps --upgrade --target $(TORCHRL_DIRECTORY) $(TORCHRL_PACKAGES)
	touch $@

include benchmarks/Makefile.inc

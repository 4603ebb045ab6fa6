PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
READY_TO_RUN := .venv/.ready-to-run
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
# A GPU machine often has torch already, and no network to make a .venv with.
NEEDS := all(map(importlib.util.find_spec, ["torch", "pytest", "pydantic"]))
OWN_TORCH := $(shell $(PYTHON) -c 'import importlib.util; print("yes" * $(NEEDS))')
GPU_PYTHON := $(if $(OWN_TORCH),$(PYTHON),$(BIN)/python)

.PHONY: setup run demo check test test-soak test-matrix test-gpu lint bench bench-gpu generate constraints

setup: $(READY)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Lockstep needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	touch $@ $(READY_TO_RUN)

$(READY_TO_RUN): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[trainer]'
	touch $@

run: $(READY_TO_RUN)
	$(BIN)/lockstep run manifests/examples/digits.yaml

demo: $(READY)
	$(BIN)/python -m benchmarks.demo

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'quick and not soak' $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not soak and not matrix' $(ARGS)

test-soak: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m soak $(ARGS)

test-matrix: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m matrix $(ARGS)

test-gpu: $(if $(OWN_TORCH),,$(READY))
	$(GPU_PYTHON) -m pytest tests/gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(if $(OWN_TORCH),,$(READY))
	PYTHONPATH=api:operator:trainer:cli$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

generate: $(READY)
	$(BIN)/python -m scripts.generate

constraints: $(READY)
	$(BIN)/pip install --upgrade --upgrade-strategy eager -e '.[dev]' "$$(grep '^torch==' constraints.txt)"
	{ head -1 constraints.txt; $(BIN)/pip freeze --all --exclude setuptools --exclude-editable | sed 's/+.*//'; } > .venv/frozen
	mv .venv/frozen constraints.txt

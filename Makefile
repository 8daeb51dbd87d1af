PYTHON ?= python3
BIN := .venv/bin
BACKENDS := tensorflow jax torch

.PHONY: setup demo test lint $(BACKENDS:%=test-%)

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[jax,torch,dev]'
	touch $@

demo: setup
	$(BIN)/relvit demo

# Two at a time: most of a test's time goes on tracing and compiling, which use one core.
test: setup
	$(MAKE) --no-print-directory --keep-going --jobs 2 $(BACKENDS:%=test-%) lint

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-tensorflow: setup
	KERAS_BACKEND=tensorflow $(BIN)/pytest -q

test-jax test-torch: test-%: setup
	KERAS_BACKEND=$* $(BIN)/pytest -q -m every_backend

PYTHON ?= python3
BIN := .venv/bin
SUITE := quick
# The longest come first, so that both cores are busy to the end.
PARTS := test-tensorflow test-torch test-jax
JOBS ?= 2
CONDA ?= $(shell command -v micromamba || command -v conda)

# Bytecode is written on first import: pip would take minutes over modules that nothing uses.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-all lint gpu-check test-installs $(PARTS)

setup: .venv/installed .venv/english

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[heic,jax,torch,dev]'
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -c 'import relvit_keras.training.experiment'
	touch $@

# spaCy's English model is not on PyPI. conda-forge has it, and so has spaCy's own site.
.venv/english: | .venv/installed
ifeq ($(CONDA),)
	$(BIN)/python -m spacy download en_core_web_sm
else
	rm -rf .venv/conda
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.venv/conda --no-deps \
		--override-channels --channel conda-forge spacy-model-en_core_web_sm=3.8
	find .venv/conda -name 'en_core_web_sm*' -type d -prune \
		-exec cp -R {} .venv/lib/python3*/site-packages/ \;
	rm -rf .venv/conda
endif
	touch $@

demo: setup
	$(BIN)/relvit demo

# Side by side: most of a test's time goes on tracing and compiling, which use one core.
test: setup
	$(MAKE) --no-print-directory --keep-going --jobs $(JOBS) $(PARTS) lint

test-all:
	$(MAKE) --no-print-directory test SUITE=all \
		PARTS='test-tensorflow test-jax test-torch test-installs'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-jax test-torch: test-%: setup
	KERAS_BACKEND=$* $(BIN)/pytest -q --suite $(SUITE)

test-tensorflow: setup
	KERAS_BACKEND=tensorflow $(BIN)/pytest -q --suite $(SUITE) --ignore tests/test_installs.py

test-installs: setup
	KERAS_BACKEND=tensorflow $(BIN)/pytest -q tests/test_installs.py

# In the active environment, which has the GPU's libraries; `make setup` installs none.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py

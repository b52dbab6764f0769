PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
OLDEST := $(abspath $(VENV))/oldest-torch
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
# Most other tests start processes, or trace large models.
FAST_TESTS := tests/launch tests/spec tests/agent tests/hosts tests/protocol tests/records \
	tests/planning tests/views tests/model/test_factories.py tests/model/test_trees.py \
	tests/serving/test_batcher.py tests/serving/test_http_limits.py \
	tests/training/test_sequencer.py tests/test_imports.py
OLDEST_TORCH_TESTS := tests/distributed tests/memory/test_report.py \
	tests/serving/test_parallel_inference.py tests/training/test_equivalence.py \
	tests/training/test_averaging.py tests/training/test_streaming.py \
	tests/training/test_parameter_server.py tests/training/test_recovery.py

.PHONY: demo test test-slow test-fast test-oldest-torch lint bench

demo: $(VENV)/.demo-installed
	$(BIN)/dlctl train examples/digits/run.yaml

test: $(INSTALLED)
	$(BIN)/python -m compileall -q dlctl
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/python -m compileall -q dlctl
	$(PYTEST) -m slow

test-fast: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --no-processes -m "not processes and not slow" $(FAST_TESTS)

test-oldest-torch: $(INSTALLED) $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest --numprocesses 3 --dist loadfile $(OLDEST_TORCH_TESTS)
	DLCTL_TEST_OLD_TORCH_PYTHON=$(OLDEST)/bin/python $(BIN)/pytest -m oldest_torch tests/e2e

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(INSTALL) '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.demo-installed

$(VENV)/.demo-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) . scikit-learn
	touch $@

$(OLDEST)/.installed: pyproject.toml constraints.txt | $(INSTALLED)
	micromamba create --yes --quiet --prefix $(OLDEST) --override-channels --channel conda-forge \
		python=3.11 'pytorch=2.6.0=cpu_mkl*' pip
	sed 's/^torch==.*/torch==2.6.0/' constraints.txt > $(OLDEST)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST)/bin/python \
		--constraint $(OLDEST)/constraints.txt --editable '.[dev]'
	touch $@

-include gpu.mk

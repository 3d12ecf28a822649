PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadgroup

# cuda12 or cuda13, after the driver. Empty where there is none. Drivers from 610 on add "UMD".
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version: *([0-9]+).*/\2/p')
CUDA ?= $(if $(DRIVER_CUDA),$(if $(filter 12,$(DRIVER_CUDA)),cuda12,cuda13))
# The tests compile every kernel even without a GPU, except on macOS, which has no compiler.
TEST_CUDA = $(or $(CUDA),$(if $(filter Darwin,$(shell uname)),,cuda13))
extras = $(addprefix $(VENV)/has-,$(1))

.PHONY: serve test test-stress test-frameworks test-cluster test-oldest lint generate openapi benchmark
.NOTPARALLEL:

serve: $(call extras,server $(CUDA))
	$(BIN)/gradserve serve $(ARGS)

# The tests start many servers and workers. Where Python is set to save no bytecode, each of them
# would compile the source anew.
test test-stress: $(call extras,server test $(TEST_CUDA))
	$(BIN)/python -m compileall -q client compiler core kernels service
	$(PYTEST) -m '$(MARKERS)' $(ARGS)

test: MARKERS = not stress
test-stress: MARKERS = stress

test-frameworks: $(call extras,server test frameworks $(TEST_CUDA))
	$(PYTEST) tests/frameworks $(ARGS)

# Linux only: Ray runs in a network namespace that has nothing but loopback.
test-cluster: $(call extras,server test ray)
	tests/cluster/isolated $(BIN)/pytest tests/cluster $(ARGS)

# The lowest versions that pyproject.toml allows, with CUDA 12, in an environment of their own.
test-oldest: .venv-oldest/constraints.txt
	PIP_CONSTRAINT=$(CURDIR)/$< $(MAKE) test test-stress VENV=.venv-oldest CUDA=cuda12

.venv-oldest/constraints.txt: pyproject.toml
	rm -rf $(@D) && mkdir $(@D)
	$(PYTHON) tests/lowest_versions.py > $@

lint: $(call extras,server lint)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The OpenAPI spec, and the manual's tables of functions and of steps.
generate: $(call extras,server)
	$(BIN)/python openapi/generate.py
	$(BIN)/python docs/generate.py

openapi: generate

benchmark: $(call extras,server test frameworks $(CUDA))
	$(if $(CUDA),$(BIN)/pip install --quiet 'jax[$(CUDA)]')
	$(BIN)/python -m benchmarks.kernels $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gradserve needs Python 3.11 or later; set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

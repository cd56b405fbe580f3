# The DSL's CUDA 13 compiler has no build for Python 3.15 yet.
PYTHON ?= python$(file <.python-version)
CUDA ?= 13
MANIFEST ?= manifests/default.toml
CACHE ?= .cache/cubinet
VLLM ?= 0.26.0 0.36.0

# The DSL always takes the newest compiler that is installed, so CUDA 12 needs an environment without 13.
ifeq ($(CUDA),12)
VENV := .venv-cu12
EXTRA := build-cu12
BUNDLE ?= artifacts-cu12
else
VENV := .venv
EXTRA := build
BUNDLE ?= artifacts
endif
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
BUILD := $(BIN)/cubinet build --cuda $(CUDA) --cache $(CACHE)

.PHONY: artifacts test test-torch test-vllm lint test-bundle test-bundle-cu12 clean

artifacts: $(VENV)/.build
	$(BUILD) $(MANIFEST) -o $(BUNDLE)

# What the GPU tests and the benchmarks need besides the default bundle.
test-bundle: $(VENV)/.dev
	$(BIN)/python -m tests.released.release build/released
	$(BUILD) tests/gpu/*.toml examples/*.toml manifests/quantized.toml manifests/moe.toml manifests/packed.toml -o build/test-bundle

# For tests/gpu/test_cuda12.py: a CUDA 12 bundle, and the runtime that a CUDA 13 torch does not bring.
test-bundle-cu12:
	$(MAKE) artifacts CUDA=12 MANIFEST=tests/gpu/cuda12/small.toml BUNDLE=build/cuda12/bundle
	mkdir -p build/cuda12/lib
	cp .venv-cu12/lib/python3*/site-packages/nvidia/cuda_runtime/lib/libcudart.so.12 build/cuda12/lib

test: lint artifacts test-bundle
	$(BIN)/pytest

# The loader's tests on another torch, as in `make test-torch TORCH=2.15.0`. It is not part of `make test`, since a
# torch for CUDA takes several GB. Nothing is constrained: that torch picks what it needs, as it does on a server.
test-torch:
	$(if $(TORCH),,$(error Name a version, as in `make test-torch TORCH=2.15.0`))
	$(PYTHON) -m venv .venv-torch-$(TORCH)
	.venv-torch-$(TORCH)/bin/pip install --quiet --editable '.[build,test]' 'torch==$(TORCH)'
	.venv-torch-$(TORCH)/bin/pytest tests/loader

# The plugin's tests beside each release of vLLM, as in `make test-vllm VLLM=0.26.0`. Each takes about 10 GB.
test-vllm: $(VLLM:%=test-vllm-%)

test-vllm-%:
	$(PYTHON) -m venv .venv-vllm-$*
	.venv-vllm-$*/bin/pip install --quiet --editable '.[cli,test]' 'vllm==$*'
	.venv-vllm-$*/bin/pytest tests/vllm

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

clean: $(VENV)/.build
	$(BIN)/cubinet clean $(BUNDLE) --cache $(CACHE)

$(VENV)/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/.build: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) '.[$(EXTRA)]'
	touch $@

$(VENV)/.dev: $(VENV)/.build
	$(INSTALL) '.[dev]'
	touch $@

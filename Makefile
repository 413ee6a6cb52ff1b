# Each target sets up what it needs in .venv. Pass arguments as in: make bench ARGS="--rows dlrm-*"
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Most modules of these packages are never imported, so each is compiled when it first is.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
NATIVE := $(shell find fusion_backend -name '*.cpp' -o -name '*.h' -o -name '*.hpp' -o -name '*.inc')
BUILT := $(VENV)/.built
DEV := $(VENV)/.with-dev-serve
PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all lint fuzz sanitize matrix bench wheel mxnet clean
.DELETE_ON_ERROR:

demo: $(VENV)/.with-core $(BUILT)
	$(BIN)/fusion-backend demo $(ARGS)

test: $(DEV) $(BUILT)
	$(BIN)/python -m pytest $(PARALLEL) $(ARGS)

test-all: $(DEV)-ray $(BUILT) mxnet
	$(BIN)/python -m pytest $(PARALLEL) -m "" $(ARGS)

# It needs no extension, and so runs while that is compiled.
lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=patterns $(BIN)/lint-imports

GRAPHS ?= 20000
REAL_GRAPHS ?= 2000
FUZZ_SECONDS ?= 1800
FINDINGS = -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/

fuzz: $(DEV)-fuzz $(BUILT)
	$(BIN)/python -m pytest $(PARALLEL) -m slow tests/differential
	$(BIN)/python -m tests.differential --graphs $(GRAPHS) $(ARGS)
	$(BIN)/python -m tests.differential --graphs $(REAL_GRAPHS) --real-sizes $(ARGS)
	$(BIN)/python -m tests.differential.planted
	$(BIN)/python -m tests.differential.planted --real-sizes
	mkdir -p build/fuzz/saved_file build/fuzz/request_body build/fuzz/text_routes build/fuzz/mxnet_symbol build/fuzz/mxnet_params
	$(BIN)/python -m fuzz.saved_file build/fuzz/saved_file $(FINDINGS)
	$(BIN)/python -m fuzz.request_body build/fuzz/request_body $(FINDINGS)
	$(BIN)/python -m fuzz.mxnet_symbol build/fuzz/mxnet_symbol $(FINDINGS)
	$(BIN)/python -m fuzz.mxnet_params build/fuzz/mxnet_params $(FINDINGS)
	$(BIN)/python -m fuzz.text_routes build/fuzz/text_routes $(FINDINGS)

sanitize matrix: $(DEV) $(BUILT)
	PATH="$(BIN):$$PATH" .ci/$@ $(PARALLEL) $(ARGS)

bench: $(VENV)/.with-bench $(BUILT)
	$(BIN)/python -m bench $(ARGS)

# MXNet imports only with an old NumPy, whose wheels end at Python 3.11. Without it, its tests skip.
mxnet: | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/mxnet
	$(VENV)/mxnet/bin/python -m pip install --quiet --only-binary :all: mxnet==1.9.1 numpy==1.23.5 \
	  || rm -r $(VENV)/mxnet

# OpenMP stays out of the wheel: a second copy would run threads of its own beside torch's.
wheel: $(VENV)/.with-wheel
	rm -rf build/wheel dist
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(BIN):$$PATH" auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist
	$(BIN)/python .ci/server_wheel.py dist/*.whl dist/server

clean:
	rm -rf build *.egg-info patterns/*.egg-info fusion_backend/native/*.so $(BUILT)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# The project and its requirements are installed apart, so that `make -j` does both at once.
$(BUILT): pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(INSTALL) --no-deps --editable .
	touch $@

$(VENV)/.with-wheel: | $(BIN)/python
	$(INSTALL) auditwheel build patchelf wheel
	touch $@

$(VENV)/.with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python .ci/requirements.py $(filter-out core,$(subst -, ,$*)) > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@

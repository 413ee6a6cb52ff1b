# Each target sets up what it needs in .venv. Pass arguments as in: make bench ARGS="--rows dlrm-*"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(shell find fusion_backend -name '*.cpp' -o -name '*.h' -o -name '*.hpp' -o -name '*.inc')

.PHONY: demo test test-all lint bench clean
.DELETE_ON_ERROR:

demo: $(VENV)/.built
	$(BIN)/fusion-backend demo $(ARGS)

test: $(VENV)/.built $(VENV)/.extra-dev
	$(BIN)/python -m pytest $(ARGS)

test-all: $(VENV)/.built $(VENV)/.extra-dev
	$(BIN)/python -m pytest -m "" $(ARGS)

lint: $(VENV)/.built $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.built $(VENV)/.extra-bench
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf build *.egg-info patterns/*.egg-info fusion_backend/native/*.so $(VENV)/.built

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml setup.py constraints.txt $(NATIVE) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# Only the extra's own requirements: installing ".[extra]" would compile the extension again.
$(VENV)/.extra-%: pyproject.toml constraints.txt | $(VENV)/.built
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@
	$(INSTALL) --requirement $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Test processes share the cores, where idle threads of BLAS and OpenMP would spin. Many start the
# command, which without cached bytecode would be compiled each time.
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-all lowest lint docs format bench constraints

demo: $(VENV)/.core
	$(BIN)/backtrail demo

test: lint
	$(PYTEST) -m "not slow"

# Also the tests that start Ray, a browser or a server, and those that train networks at length.
test-all: lint docs
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual as a site in site/. A broken link or a missing page fails it.
docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.all

# Runs the demo on the lowest versions that pyproject.toml allows.
lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet uv
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct \
		--only-binary :all: --requirements pyproject.toml --extra serve --extra export --extra databases --extra delta
	.venv-lowest/bin/python -m pip install --quiet --no-deps .
	.venv-lowest/bin/backtrail demo --out .venv-lowest/demo
	.venv-lowest/bin/backtrail export .venv-lowest/demo/policy --onnx .venv-lowest/demo/policy.onnx

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear .venv-pins
	.venv-pins/bin/python -m pip install --quiet '.[dev]'
	.venv-pins/bin/python -m pip freeze --exclude backtrail > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@

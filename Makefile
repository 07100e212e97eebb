PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The pinned versions, and ONNX Runtime, have no wheels for Python 3.15 and later.
IS_NEWER := $(shell $(PYTHON) -c 'import sys; print("yes" * (sys.version_info >= (3, 15)))')
PIP := $(BIN)/python -m pip install --quiet $(if $(IS_NEWER),,--constraint constraints.txt)
PUBLISHED := $(VENV)-published
PUBLISHED_TESTS := tests/published tests/cli/test_shrinking.py tests/runs/test_saving.py \
	tests/accelerating/test_runtimes.py $(wildcard tests/sources)

.PHONY: run test test-published lint benchmark

# Options go in ARGS: make run ARGS="--data photos"
run: $(VENV)/.installed
	$(BIN)/densenas run $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 $(ARGS)

# The tests on networks from libraries that need torchvision, in an environment of their own.
test-published: $(PUBLISHED)/.installed
	$(PUBLISHED)/bin/pytest --quiet --numprocesses auto --maxprocesses 4 $(PUBLISHED_TESTS) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/speed.py $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable "$(if $(IS_NEWER),.,.[onnx])"
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	touch $@

# torchvision needs its own release of torch. The dev extra is left out, as its tests run in the first.
$(PUBLISHED)/.installed: pyproject.toml constraints.txt requirements-published.txt
	$(PYTHON) -m venv $(PUBLISHED)
	grep -v '^torch==' constraints.txt > $(PUBLISHED)/constraints.txt
	$(PUBLISHED)/bin/python -m pip install --quiet --no-compile --editable ".[onnx,spandrel]" \
		--requirement requirements-published.txt --constraint $(PUBLISHED)/constraints.txt
	$(PUBLISHED)/bin/python -m pip install --quiet --no-deps openvino==2026.5.1  # without its telemetry
	touch $@

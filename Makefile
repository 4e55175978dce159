PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ON_GPU := JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false

.PHONY: demo test test-ptx lint docs figures bench gpu-check
.PRECIOUS: $(VENV)/.%

demo: $(VENV)/.sklearn
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(TEST_OPTIONS)

test-ptx: $(VENV)/.test $(VENV)/.ptx
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest -n auto --maxprocesses 4 --ptx tests/gpu/test_compilation.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

figures: $(VENV)/.dev
	for name in classroom volume scan groups frontier; do $(BIN)/python examples/$$name.py docs/figures; done

bench: $(VENV)/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

gpu-check: $(VENV)/.cuda $(VENV)/.test $(VENV)/.bench
	$(ON_GPU) $(BIN)/python -m pytest -n auto --maxprocesses 4 tests/gpu/test_kernels.py tests/runtime/test_vmap.py tests/runtime/test_batch_solve.py
	$(ON_GPU) $(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]' $(PINS)
	touch $@

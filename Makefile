PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-gpu lint docs

demo: $(READY)
	$(BIN)/python examples/quickstart.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

test-gpu: $(READY)
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[cuda]"
	$(BIN)/python -m pytest -q -n 4 tests/test_gpu.py

# The site is built from a copy in the repository's layout, so that the same links serve both.
docs: $(READY)
	rm -rf build/manual && mkdir -p build/manual
	cp -r README.md CHANGELOG.md docs examples build/manual
	$(BIN)/mkdocs build --strict

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@

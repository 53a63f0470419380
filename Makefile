PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cuda

.PHONY: install demo test lint generate docs check-gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/feduq demo --out demo --overwrite

# Tests start many processes. Where Python is told to keep no bytecode, each would compile the package again.
test: install
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The speed table follows also where a job fails, but not where the device cannot be used.
check-gpu: install
	@$(BIN)/python scripts/check_gpu.py $(DEVICE); status=$$?; \
	[ $$status = 2 ] || $(BIN)/python benchmarks/speed/run.py --no-peers --device $(DEVICE) || status=1; exit $$status

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python scripts/check_branches.py

generate: install
	$(BIN)/python scripts/generate.py

docs: install
	$(BIN)/mkdocs build --strict --quiet

# Every target sets up .venv first. Set PYTHON to choose the interpreter (3.11 or later) of a new one.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint cubins

demo: $(INSTALLED)
	$(BIN)/nvfp4-gemm demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

cubins: $(INSTALLED)
	$(BIN)/python tools/build_cubins.py

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Set PYTHON, as in: make test PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# Each target first sets up its environment. Set PYTHON to choose the interpreter (3.11 or later) of a new one.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-vllm lint cubins

demo: .venv/installed
	$(BIN)/nvfp4-gemm demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow and not gpu and not exhaustive' --every-build

test-slow: .venv-slow/installed
	.venv-slow/bin/pytest -n 2 --dist worksteal -m '(slow or gpu) and not exhaustive'

test-vllm: .venv-slow/has-vllm
	.venv-slow/bin/pytest tests/vllm_plugin

# One tool's failure does not hide another's.
lint: .venv/installed
	@status=0; for tool in 'ruff check .' 'ruff format --check .' mypy 'lint-imports --no-logo'; do \
		echo $$tool; $(BIN)/$$tool || status=1; \
	done; exit $$status

cubins: .venv/installed
	$(BIN)/python tools/build_cubins.py

# torch has an environment of its own, so that .venv stays light.
.venv/installed: EXTRAS := dev
.venv-slow/installed: EXTRAS := dev,slow
.venv/installed .venv-slow/installed: %/installed: pyproject.toml | %/bin/pip
	$*/bin/pip install --quiet --disable-pip-version-check --editable '.[$(EXTRAS)]'
	touch $@

# vLLM's whole list of dependencies takes many gigabytes, and another torch.
.venv-slow/has-vllm: tests/vllm_plugin/requirements.txt .venv-slow/installed
	.venv-slow/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile --requirement $<
	touch $@

.venv/bin/pip .venv-slow/bin/pip: %/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Set PYTHON, as in: make test PYTHON=python3.12")'
	$(PYTHON) -m venv $*

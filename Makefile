PYTHON ?= python3
BIN = .venv/bin
# uv installs in seconds where pip takes minutes. Without bytecode, every start of Prefect would compile it again.
INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraints constraints.txt
# For the same reason, the tests cache the bytecode of the checkout itself.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-services test-slow lint

demo: .venv/.demo
	$(BIN)/servetune demo

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal

test-services: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'services and not slow'

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit("servetune needs Python 3.11 or later; set PYTHON" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	touch $@

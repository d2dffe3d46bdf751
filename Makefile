PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install generated

demo: .venv/base
	$(BIN)/veilrec demo --out demo-run --overwrite

test: lint
	$(BIN)/pytest --numprocesses 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: install
	$(BIN)/python tools/keywords.py
	$(BIN)/python tools/options_page.py

install: .venv/installed

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	sh tools/install.sh $(BIN)/pip "" --editable
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	sh tools/install.sh $(BIN)/pip all,dev --editable
	touch .venv/base $@

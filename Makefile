PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
PIP := $(BIN)/python -m pip install -c constraints.txt

.PHONY: install run bench test test-browser test-slow test-deploy test-compose lint

install: .venv/.installed

run: .venv/.installed
	$(BIN)/python -m server.run --schedule chronological

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: .venv/.installed-dev
	$(BIN)/python -m pytest -m slow --numprocesses 2

# The dashboard in Chromium, which must be installed. CHROMIUM may name its program.
test-browser: .venv/.installed-dev
	$(BIN)/python -m pytest -m browser

# Real SuperLink and sites' processes, and a real PostgreSQL, whose programs must be installed.
test-deploy: .venv/.installed-dev
	$(BIN)/python -m pytest -m 'processes or postgres'

# Builds the image and runs compose.yaml. It needs a Docker engine, and port 8501.
test-compose: .venv/.installed-dev
	$(BIN)/python -m pytest -m compose -s

# Writes bench.json. BENCH='training --data DIR --backbone DIR' chooses parts, data and weights.
bench: .venv/.installed-dev
	$(BIN)/python benchmarks/speed --device $(DEVICE) $(BENCH)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14) and "fedsim needs Python 3.11 to 3.13. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e '.[dev]'
	touch .venv/.installed $@

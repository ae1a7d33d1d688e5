PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint fuzz

demo: $(VENV)/installed
	$(BIN)/python tutorials/demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto

SCHEDULES ?= 2000
fuzz: $(VENV)/installed
	$(BIN)/python tests/fuzz/schedule_fuzzer.py $(SCHEDULES)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

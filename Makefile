PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint fuzz tutorials gpu-check

demo: $(VENV)/with-core
	$(BIN)/python tutorials/demo.py

# Many tests start an interpreter, which would compile the package anew if no bytecode were kept.
# There is a worker on each core, so threads that spin while they wait would only take its time.
# With `worksteal` a worker takes neighbouring tests, which share fixtures.
test: $(VENV)/with-test
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
		$(BIN)/python -m pytest -n auto --dist worksteal

SCHEDULES ?= 2000
fuzz: $(VENV)/with-test
	$(BIN)/python tests/fuzz/schedule_fuzzer.py $(SCHEDULES)

# For a machine with an NVIDIA card. It writes build/gpu-check.md.
gpu-check: $(VENV)/with-test
	$(BIN)/python benchmarks/gpu_check.py

# mypy reads the libraries that the tests install.
lint: $(VENV)/with-test $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# SAVE=1 writes the new outputs into the notebooks, and OFFLINE=1 leaves out those that download a model.
DOWNLOADING := tutorials/06_%
NOTEBOOKS ?= $(filter-out $(if $(filter 1,$(OFFLINE)),$(DOWNLOADING)),$(sort $(wildcard tutorials/*.ipynb)))
tutorials: $(VENV)/with-tutorials
	$(BIN)/python -m nbconvert --to notebook --execute --ExecutePreprocessor.record_timing=False \
		--Exporter.preprocessors=nbconvert.preprocessors.CoalesceStreamsPreprocessor \
		$(if $(filter 1,$(SAVE)),--inplace,--output-dir build/tutorials) $(NOTEBOOKS)

# Each target installs only the extra that it needs, into one environment.
$(VENV)/with-core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/with-%: $(VENV)/with-core
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

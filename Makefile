PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo docs test test-gpu test-slurm lint bench

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,evaluate,mup,quantization,slurm,vq]"
	touch $@ .venv/installed-package

.venv/installed-package: setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

demo: .venv/installed-package
	$(BIN)/lightning-lm fit -c memorization/quickstart

docs: .venv/installed-package
	$(BIN)/python -m pip install --quiet --editable ".[docs]"
	$(BIN)/mkdocs build --strict

test: install
	$(BIN)/python -m pytest --numprocesses 2

test-gpu: install
	$(BIN)/python -m pytest -m gpu

# In a network of its own, since torch's rendezvous listens on every interface. SLURM wants an address besides 127.0.0.1.
test-slurm: install
	unshare --net sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && $(BIN)/python -m pytest -m slurm tests/slurm'

bench: install
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m pip install --quiet --no-deps litgpt==0.5.13  # Its pins contradict transformers', and its model needs none of them.
	$(BIN)/python -m benchmarks $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p lightning_lm
	$(BIN)/lint-imports

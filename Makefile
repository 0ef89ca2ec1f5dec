PYTHON ?= python3
BIN := .venv/bin
# Tests start many processes, each of which would otherwise compile what it imports.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install browser demo test test-quick test-all lint reference bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/prefloop demo

test: install browser
	$(PYTEST)

# Some files for each package. pytest fails if one of them is no longer there.
QUICK := tests/test_architecture.py \
	tests/stats/test_statistics.py \
	tests/data/test_store.py tests/data/test_readers.py \
	tests/models/test_passes.py tests/models/test_endpoint.py \
	tests/rewards/test_rewards.py \
	tests/train/test_losses.py tests/train/test_against_trl.py tests/train/test_grpo.py tests/released \
	tests/eval/test_bench.py \
	tests/launch/test_python_api.py

# Leaves out ZeRO-3, whose ranks take long to start.
test-quick: install
	$(PYTEST) -k 'not zero3' $(QUICK)

# Also the slow tests and the whole distributed matrix. Slurm's need root and Debian's slurmctld, slurmd, slurm-client and munge.
test-all: install browser
	$(PYTEST) -m ''

# Installs Chromium for root on Debian. Where there is none, the test that opens a report is skipped.
browser:
	-@which chromium >/dev/null || [ "$$(id -u)" != 0 ] || \
		{ apt-get -qq update && apt-get -qq install --no-install-recommends chromium; } >/dev/null

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

reference: install
	$(BIN)/python -m prefloop.launch.cli.reference

bench: install
	$(BIN)/python -m benchmarks.cpu $(ARGS)

# Installs and downloads nothing. Without a .venv, it takes the prefloop that $(PYTHON) has.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

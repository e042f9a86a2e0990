PYTHON ?= python3
# Extra pip arguments for installing torch alone, such as the index of its CPU build.
export TORCH_SOURCE ?=
JOBS ?= 2

BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadfile
QUICK := chat collators data_collator layout packing randomness rows tokenization_utils_base test_package.py \
	inspection/test_checks.py inspection/test_show.py

.PHONY: install demo test-quick test test-all test-gpu style quality benchmark sweep check-upstream

install: $(INSTALLED)

$(INSTALLED): requirements-dev.txt pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH_SOURCE) $$(grep '^torch==' requirements-dev.txt)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

demo: install
	$(BIN)/python docs/examples/demo.py

# It leaves out the comparison with transformers, and the tests that train.
test-quick: install
	$(BIN)/python -m pytest -p tests.quick -p no:logging -m "not slow" --ignore tests/packing/test_groups.py \
		$(addprefix tests/,$(QUICK))

test: install
	$(BIN)/python -m utils.releases 4.57.6
	$(PYTEST) -m "not slow"

test-all: test
	$(BIN)/python -m utils.releases
	$(PYTEST) -m slow

# Without a GPU, the tests for CUDA are skipped and the rest runs shrunk on the CPU.
test-gpu: install
	$(BIN)/python -m pytest -rs $$(grep -rli --include='test_*.py' cuda tests)
	$(BIN)/python -m utils.releases --run utils.benchmark.device liger

style: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

quality: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install
	$(BIN)/python -m utils.releases 4.57.6
	$(BIN)/python -m utils.benchmark

sweep: install
	$(BIN)/python -m utils.sweep
	$(BIN)/python -m utils.releases --run utils.sweep 4.57.6 4.50.3
	$(BIN)/python -m utils.sweep.unpadding
	$(BIN)/python -m utils.releases --run utils.sweep.unpadding 4.57.6
	$(BIN)/python -m utils.releases --run utils.sweep.images torch-2.11

check-upstream: install
	$(BIN)/python -m utils.check_upstream $(VERSION)

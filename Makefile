# Targets run in .venv, which the first one creates. To use an environment that already has the
# "dev" extra, name its interpreter: make test PYTHON=python
PYTHON ?= .venv/bin/python
ENVIRONMENT = $(if $(filter .venv/%,$(PYTHON)),.venv/installed)
# The interpreter from which `test-gpu-stack` creates its environment.
PYTHON_3_12 ?= python3.12
# One process per core, each on one thread.
PYTEST = OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 14 --dist worksteal
QUICK_TESTS = not (slow or data or gpu)

.PHONY: demo test test-quick test-fake-cuda test-gpu-stack lint gpu

demo: $(ENVIRONMENT)
	$(PYTHON) examples/digits.py

test: $(ENVIRONMENT)
	$(PYTEST)

test-quick: $(ENVIRONMENT)
	$(PYTEST) -m "$(QUICK_TESTS)"

# The GPU tests and operation counts on tests/support/fake_cuda.py, which needs g++.
test-fake-cuda: $(ENVIRONMENT)
	$(PYTEST) --fake-cuda tests

# The versions that the GPU tests run on. The package is imported from the checkout.
test-gpu-stack: PYTHON = .venv-gpu-stack/bin/python
test-gpu-stack: .venv-gpu-stack/installed
	PYTHONPATH="$(CURDIR)" $(PYTEST) -m "$(QUICK_TESTS) or onnx or kernel_compilation"

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Installs nothing: it uses the machine's own torch. The benchmarks run even if a test fails.
gpu: PYTHON = python3
gpu:
	@export PYTHONPATH="$(CURDIR):$$PYTHONPATH" PYTHONUNBUFFERED=1 TEMPSCALE_NO_SKIPS=gpu; status=0; \
	$(PYTEST) -m gpu tests || status=1; \
	$(PYTHON) benchmarks/gpu.py || status=1; \
	exit $$status

.venv/installed: pyproject.toml
	python3.15 -m venv .venv
	$(PYTHON) -m pip install -q --upgrade -e ".[dev]"
	touch $@

.venv-gpu-stack/installed: .ci/gpu-stack-requirements.txt
	$(PYTHON_3_12) -m venv .venv-gpu-stack
	$(PYTHON) -m pip install -q -r $<
	touch $@

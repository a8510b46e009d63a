# Every target does its own set-up. Settings are variables: MODEL_ID=google-t5/t5-small make run
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --constraint constraints.txt
SPECS := pyproject.toml constraints.txt

.PHONY: run test test-slow test-neuron-versions lint bench bench-features bench-replicas soak
.PHONY: docs constraints

run: .venv/.base
	$(BIN)/tokenmill serve

test: .venv/.dev
	$(BIN)/pytest -m "not slow"

test-slow: .venv/.slow-tests
	$(BIN)/pytest -m slow

test-neuron-versions: .venv-neuron/.installed
	.venv-neuron/bin/pytest tests/backends -k neuron

# The benchmarks and examples import `tokenmill`, which mypy finds only as a folder of that name.
lint: .venv/.slow-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	mkdir -p build/typed && ln -sfn ../../app build/typed/tokenmill
	MYPYPATH=build/typed $(BIN)/mypy benchmarks examples
	$(BIN)/lint-imports

bench: .venv/.bench .venv-peers/.installed
	$(BIN)/python -m benchmarks.compare --peers .venv-peers/bin/python --chart docs/speed.png

bench-features: .venv/.bench
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.fairness
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.bandwidth

# As root, for a network namespace.
bench-replicas: .venv/.bench
	$(BIN)/python -m benchmarks.replicas

soak: .venv/.base
	$(BIN)/python -m benchmarks.soak

docs: .venv/.base
	$(BIN)/python -m tests.docs.generated

constraints:
	echo torch==2.13.0 | uv pip compile pyproject.toml --constraint - --universal \
	    --extra slow-tests --extra bench --extra cuda --python-version 3.10 \
	    --no-annotate --no-header --quiet --output-file constraints.txt

.venv/.base: $(SPECS)
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable .
	touch $@

# TGI's client asks for an old huggingface_hub that it does not need.
.venv/.dev: .venv/.base
	$(BIN)/python $(INSTALL) --editable '.[dev]'
	$(BIN)/python $(INSTALL) --no-deps text-generation==0.7.0
	touch $@

.venv/.slow-tests .venv/.bench: .venv/.%: .venv/.dev
	$(BIN)/python $(INSTALL) --editable '.[$*]'
	touch $@

# The libraries of AWS's Neuron image. That image also has Python 3.10 and NEURON_TORCH=2.7.1.
NEURON_TORCH ?= 2.13.0
.venv-neuron/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-neuron
	.venv-neuron/bin/pip install --editable . pytest hypothesis \
	    torch==$(NEURON_TORCH) 'transformers==4.48.*' 'numpy<2'
	.venv-neuron/bin/pip uninstall --yes numba llvmlite
	touch $@

# llama-cpp-python compiles for this processor, which takes some minutes.
.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --requirement benchmarks/peers.txt
	touch $@

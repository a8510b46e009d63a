# Every target does its own set-up. Settings are variables: MODEL_ID=google-t5/t5-small make run
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --constraint constraints.txt
SPECS := pyproject.toml constraints.txt

.PHONY: run test test-slow test-neuron-versions test-arm lint bench bench-features bench-replicas soak
.PHONY: test-cuda bench-host bench-embeddings gpu-wheels gpu-check gpu-correctness gpu-speed
.PHONY: docs constraints

run: .venv/.base
	$(BIN)/tokenmill serve

# A file's tests stay together, since they share servers. Tests also wait, so three fill two cores.
IN_PARALLEL := -n 3 --dist loadfile --no-loadscope-reorder
test: .venv/.dev
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow"

test-slow: .venv/.slow-tests
	$(BIN)/pytest $(IN_PARALLEL) -m slow

GPU_TESTS := tests/cuda tests/backends/test_contract.py
TOO_SLOW_TO_INTERPRET := (seq2seq-cuda or memory-cuda)
PRETEND := tests.cuda.pretend
test-cuda: export TRITON_DISABLE_LINE_INFO := 1
test-cuda: .venv/.slow-tests
	$(BIN)/pytest -n 2 -p $(PRETEND) -m "gpu or pretend" $(GPU_TESTS) \
	    -k "not $(TOO_SLOW_TO_INTERPRET)"
	@# A few cases take every path of the two stages.
	$(BIN)/python -m $(PRETEND) benchmarks.gpu correctness int4 BERT --rehearse $(PRETEND)
	$(BIN)/python -m $(PRETEND) benchmarks.gpu speed A3B BERT 'BART-large in' \
	    --rehearse '$(PRETEND) --shapes'

test-neuron-versions: .venv-neuron/.installed
	.venv-neuron/bin/pytest tests/backends tests/handler -k "neuron or direct_call"

ARM := $(CURDIR)/build/arm
test-arm: $(ARM)/site
	NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES= EXPECTED_TARGET='ARM sdot' PYTHONPATH=$< \
	    qemu-aarch64 -cpu neoverse-n1 -L $(ARM)/root $(ARM)/root/usr/bin/python3.11 \
	    -m pytest -m "not slow" $(patsubst %,tests/kernels/test_%.py,cpu packing whole_model)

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
	$(BIN)/python -m benchmarks.formats

bench-embeddings: .venv/.bench .venv-embedders/.installed
	$(BIN)/python -m benchmarks.embeddings --peers .venv-embedders/bin/python

bench-features: .venv/.bench
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.sampling
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.fairness
	$(BIN)/python -m benchmarks.documents
	$(BIN)/python -m benchmarks.pictures
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.stories
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.bandwidth

bench-host: .venv/.slow-tests
	$(BIN)/python -m $(PRETEND) --shapes --step-ms 8 --tokens 32000 benchmarks.host

# Where there is a network, for a GPU host that has none.
GPU_PYTHON ?= 3.12
gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --requirement benchmarks/gpu/wheels.txt --dest wheels \
	    --constraint constraints.txt --only-binary :all: --python-version $(GPU_PYTHON) \
	    $(patsubst %,--platform manylinux%_x86_64,2014 _2_17 _2_28 _2_31 _2_34)
	@# The host's own numpy is the one that its torch and Numba were built for.
	rm wheels/numpy-*

# On the GPU host, with its own Python. Each stage ends within 8 minutes.
RESULTS ?= build/gpu-check
# An interrupted pytest still prints its failures.
ON_HOST := PYTHONPATH=build/gpu-site PYTHONUNBUFFERED=1 timeout --signal INT --kill-after 20
gpu-check: gpu-correctness gpu-speed
gpu-correctness gpu-speed: SHELL := bash -o pipefail

# The tests mostly compile kernels, so they run beside the real shapes.
gpu-correctness: export OMP_WAIT_POLICY := passive
gpu-correctness: build/gpu-site
	mkdir -p $(RESULTS)
	$(ON_HOST) 450 $(PYTHON) -m pytest -v -n auto --maxprocesses 12 --dist worksteal \
	    -m gpu $(GPU_TESTS) 2>&1 | tee $(RESULTS)/tests.log & \
	$(ON_HOST) 450 $(PYTHON) -m benchmarks.gpu correctness 2>&1 | tee $(RESULTS)/correctness.md; \
	shapes=$$?; wait $$! && exit $$shapes

gpu-speed: build/gpu-site
	mkdir -p $(RESULTS)
	$(ON_HOST) 450 $(PYTHON) -m benchmarks.gpu speed 2>&1 | tee $(RESULTS)/speed.md

build/gpu-site: $(wildcard wheels/*.whl)
	@test -n "$^" || { echo "wheels/ is empty; fill it with make gpu-wheels"; exit 1; }
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $@ $^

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
.venv/.dev .venv/.slow-tests .venv/.bench: .venv/.%: $(SPECS)
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable '.[dev,$*]'
	$(BIN)/python $(INSTALL) --no-deps text-generation==0.7.0
	touch .venv/.base .venv/.dev $@

# The libraries of AWS's Neuron image. That image also has Python 3.10 and NEURON_TORCH=2.7.1.
NEURON_TORCH ?= 2.13.0
.venv-neuron/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-neuron
	.venv-neuron/bin/pip install --editable . pytest hypothesis \
	    torch==$(NEURON_TORCH) 'transformers==4.48.*' 'numpy<2'
	.venv-neuron/bin/pip uninstall --yes numba llvmlite
	touch $@

# apt keeps its state apart, so nothing is installed on the machine. This torch has no CUDA.
ARM_APT := apt-get -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache=$(ARM) \
    -o Dir::State=$(ARM) -o Dir::State::status=/dev/null
$(ARM)/site:
	mkdir -p $(ARM)/lists/partial $(ARM)/archives/partial
	$(ARM_APT) update
	$(ARM_APT) install --download-only --yes --no-install-recommends python3.11 libstdc++6 libgomp1
	for package in $(ARM)/archives/*.deb; do dpkg --extract $$package $(ARM)/root; done
	$(PYTHON) -m pip install --target $@ --only-binary :all: --python-version 3.11 \
	    $(patsubst %,--platform manylinux%_aarch64,2014 _2_27 _2_28 _2_31 _2_34) \
	    . torch==2.9.1 pytest hypothesis

# llama-cpp-python compiles for this processor, which takes some minutes.
.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --requirement benchmarks/peers.txt
	touch $@

.venv-embedders/.installed: benchmarks/embedding_peers.txt
	$(PYTHON) -m venv .venv-embedders
	.venv-embedders/bin/pip install --requirement $<
	touch $@

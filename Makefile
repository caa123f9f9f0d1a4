# Each target makes the environment that it needs. `make PYTHON=/path/to/python ...` picks the interpreter.

# Tests start hundreds of processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

VENV ?= .venv
PINS ?=
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist worksteal
PEERS = SHARDAX_PEERS_PYTHON=$(CURDIR)/.venv-peers/bin/python
MINIO ?= $(or $(shell command -v minio),$(CURDIR)/.venv-s3/bin/minio)
S3 = SHARDAX_MINIO=$(MINIO)
OLDEST = VENV=.venv-oldest PYTHON="$(shell sh tools/find-python.sh 3.11)" PINS="jax==0.10.2"
CHOSEN = $(or $(PYTHON),$(shell sh tools/find-python.sh))

.PHONY: environments demo test test-slow test-all test-oldest test-extended test-s3 test-browser test-peers test-sass test-wheel lint bench bench-full-size reference notebooks oldest-venv cuda-venv clean FORCE

# A machine with an NVIDIA GPU gets an environment with CUDA for the demo.
DEMO = $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),.venv-gpu,$(VENV))
demo:
	@$(MAKE) -s VENV=$(DEMO) $(if $(filter .venv-gpu,$(DEMO)),PINS="jax[cuda13]") $(DEMO)/.installed
	@$(DEMO)/bin/python examples/demo.py configs/demo.toml

test: $(VENV)/.installed
	$(PYTEST) -m "not slow and not peers and not sass and not s3 and not browser and not extended" $(TESTS)

test-slow: $(VENV)/.installed
	$(PYTEST) -m "slow and not peers and not sass and not extended"

test-all: test test-slow

# The quick tests of the code that leans on JAX's and Flax's newer parts, on the oldest versions of both.
BY_VERSION = tests/layouts tests/training tests/nn tests/state tests/models/test_decoder.py tests/models/test_training.py \
	tests/kernels/test_sharded.py tests/kernels/test_dispatch.py tests/kernels/test_attention_kernels.py \
	tests/kernels/test_accelerator_steps.py tests/test_package.py
test-oldest:
	$(MAKE) test $(OLDEST) TESTS="$(BY_VERSION)"

# All that `.ci/run` leaves out for its time.
test-extended: $(VENV)/.installed .venv-peers cuda-venv
	$(PEERS) $(PYTEST) -m "extended and not sass"
	$(CUDA_PYTHON) -m pytest -q -n 2 -m "extended and sass"
	$(MAKE) test $(OLDEST)
	$(MAKE) test-sass JAX=0.11.2
	$(MAKE) test-wheel

test-s3: $(VENV)/.installed $(MINIO)
	$(S3) $(PYTEST) -m s3

test-browser: $(VENV)/.installed
	@for name in chromium chromium-browser google-chrome; do command -v $$name; done | grep -q . \
		|| { apt-get update -qq && apt-get install -qq --no-install-recommends chromium >/dev/null; }
	@$(BIN)/python -m pip install -q -e ".[test-browser]"
	$(BIN)/python -m pytest -q -m "browser and not extended"

test-peers: $(VENV)/.installed .venv-peers
	$(PEERS) $(PYTEST) -m "peers and not extended"

# Compiles the kernels and a training step for GPUs, without one. JAX= picks the version.
JAX ?= 0.12.1
CUDA_WHEELS = jax==$(JAX) jax-cuda13-plugin==$(JAX) jax-cuda13-pjrt==$(JAX) nvidia-cuda-nvcc nvidia-cuda-nvdisasm
CUDA_PYTHON = JAX_PLATFORMS=cpu .venv-cuda-$(JAX)/bin/python
test-sass: cuda-venv
	$(CUDA_PYTHON) -m pytest -q -n 2 --dist worksteal -m "sass and not extended"

test-wheel:
	sh tools/check-wheel.sh "$(CHOSEN)"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ONLY=matmul` runs one of them.
ONLY ?= matmul decoding loading packed_loading quantizing containers planning decoder_planning fsdp scanned_layers orbax_checkpoints checksums stats object_store
bench: $(VENV)/.installed .venv-peers $(MINIO) $(if $(filter decoding,$(ONLY)),.venv-peers/.llama-cpp)
	@for name in $(ONLY); do echo "== $$name"; $(PEERS) $(S3) $(BIN)/python benchmarks/$$name.py || exit 1; done

bench-full-size: cuda-venv
	$(CUDA_PYTHON) benchmarks/full_size.py
	$(CUDA_PYTHON) benchmarks/step_speed.py
	$(CUDA_PYTHON) benchmarks/calibration_memory.py

reference: $(VENV)/.installed
	$(BIN)/python tools/write_reference.py

notebooks: cuda-venv
	$(CUDA_PYTHON) tools/run_notebooks.py notebooks/*.ipynb

clean:
	rm -rf .venv .venv-* dist

# Naming a Python checks the environment again, and remakes it if it was made from another.
$(VENV)/.installed: pyproject.toml $(if $(PYTHON),FORCE)
	@sh tools/make-venv.sh "$(CHOSEN)" $(VENV) -e ".[test,lint]" $(PINS)

# Those of `.ci/run`, for `make -j`.
environments: $(VENV)/.installed oldest-venv .venv-peers cuda-venv $(MINIO)

oldest-venv:
	@$(MAKE) -s $(OLDEST) .venv-oldest/.installed

cuda-venv:
	@$(MAKE) -s VENV=.venv-cuda-$(JAX) PINS="$(CUDA_WHEELS)" .venv-cuda-$(JAX)/.installed

# PyTorch, transformers and MLX stay apart from JAX. The last three need no dependency beyond those.
.venv-peers: tools/peers.txt
	@sh tools/make-venv.sh "$(or $(PEERS_PYTHON),$(shell sh tools/find-python.sh 3.11 || sh tools/find-python.sh))" $@ -r $<
	@$@/bin/python -m pip install -q --no-deps autoawq==0.2.9 auto-gptq==0.7.1 bitsandbytes
	@touch $@

# Compiled here, which takes minutes: a prebuilt llama.cpp may lack this CPU's vector instructions.
.venv-peers/.llama-cpp: | .venv-peers
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" .venv-peers/bin/python -m pip install -q --no-cache-dir \
		--no-binary llama-cpp-python llama-cpp-python==0.3.38
	@touch $@

# The S3 server of the tests, unless one is on the PATH.
$(CURDIR)/.venv-s3/bin/minio:
	micromamba create -qy -p $(CURDIR)/.venv-s3 -c conda-forge minio-server

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PARALLEL := -q --numprocesses 2 --dist worksteal
PYTEST := $(BIN)/pytest $(PARALLEL)
OLDEST := $(VENV)-oldest
OLDEST_TORCH := $(VENV)-oldest-torch
OLDEST_RELEASES := keras==3.7.0 lightning==2.4.0 pytorch-lightning==2.4.0 tensorflow==2.18.0 jax==0.5.0 \
	transformers==4.57.1 flax==0.10.4
# This Keras names no layers on JAX, and cannot itself train a stateful layer on torch.
OLDEST_KERAS_CALL := tests/keras/test_call.py -k "not names_the_layer_and_finds and not a_stateful_layer"
# These tests compile the same small programs over and over, and run each only a few times.
QUICK_JAX := XLA_FLAGS=--xla_backend_optimization_level=0 JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
	JAX_COMPILATION_CACHE_DIR=$(abspath $(VENV))/jax-cache
# Whole fits, which `make test` runs on one backend and `make test-end-to-end` on the other two.
KERAS_PIPELINES := tests/keras/test_same_run.py tests/keras/test_recovery.py
# TensorFlow's profiler writes out all that XLA has compiled in the process, which would slow the tests after these.
KERAS_TABLE := tests/keras/test_own_update.py
# The demo, the notebooks and the benchmarks each show a first search, and leave your cache alone.
export BATCHFIT_CACHE := /dev/null
# The tests start hundreds of processes, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist

.PHONY: demo test test-end-to-end test-oldest test-oldest-torch test-libraries test-gpu
.PHONY: notebooks notebook-outputs lint stubs release
.PHONY: bench bench-card bench-gpu bench-survival bench-ways bench-quality bench-explain bench-trainer bench-ranks
.PHONY: bench-lengths

# The variable makes glibc give freed tensors back, so that the cap on a CPU acts as a card does.
demo: $(VENV)/demo-installed
	MALLOC_MMAP_THRESHOLD_=65536 $(BIN)/python examples/demo.py

test: $(VENV)/dev-installed
	KERAS_BACKEND=tensorflow $(PYTEST) --ignore tests/end_to_end --ignore tests/gpu --ignore $(KERAS_TABLE)
	KERAS_BACKEND=tensorflow $(PYTEST) $(KERAS_TABLE)
	KERAS_BACKEND=jax $(QUICK_JAX) $(PYTEST) tests/keras $(addprefix --ignore ,$(KERAS_PIPELINES))
	KERAS_BACKEND=torch $(PYTEST) tests/keras $(addprefix --ignore ,$(KERAS_PIPELINES))

test-end-to-end: $(VENV)/dev-installed
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not gpu" tests/end_to_end tests/gpu
	KERAS_BACKEND=jax $(QUICK_JAX) $(PYTEST) $(KERAS_PIPELINES)
	KERAS_BACKEND=torch $(PYTEST) $(KERAS_PIPELINES)

# This transformers does not load beside Keras 3 unless it is told to leave TensorFlow alone.
test-oldest: $(OLDEST)/installed
	USE_TF=0 $(OLDEST)/bin/pytest $(PARALLEL) tests/trainer tests/exact/test_recomputing.py
	KERAS_BACKEND=tensorflow $(OLDEST)/bin/pytest $(PARALLEL) tests/tensorflow tests/jax tests/lightning \
		tests/keras/test_callback.py tests/keras/test_rates.py tests/keras/test_recovery.py \
		tests/recovery/test_lightning.py tests/end_to_end/test_ddp.py tests/end_to_end/test_tensorflow_pool.py
	$(OLDEST)/bin/pytest $(PARALLEL) tests/end_to_end/test_ranks.py -k "lightning_job or keras"
	KERAS_BACKEND=jax $(OLDEST)/bin/pytest $(PARALLEL) $(OLDEST_KERAS_CALL)

# Not in CI: the oldest torch comes with 5 GB of CUDA libraries.
test-oldest-torch: $(OLDEST_TORCH)/installed
	KERAS_BACKEND=torch $(OLDEST_TORCH)/bin/pytest $(PARALLEL) tests/torch tests/card tests/lightning \
		tests/end_to_end/test_ddp.py $(OLDEST_KERAS_CALL)

# Not in CI: these libraries bring 2 GB of dependencies.
test-libraries: $(VENV)-libraries/installed
	$(VENV)-libraries/bin/pytest -q tests/tutorials/libraries.py

# Each framework wants its own CUDA libraries, so each gets its own environment.
test-gpu: $(VENV)-gpu-torch/installed $(VENV)-gpu-jax/installed $(VENV)-gpu-tensorflow/installed
	$(VENV)-gpu-torch/bin/python -m tools.gpu_suite
	$(VENV)-gpu-jax/bin/pytest -m gpu tests/gpu/test_keras.py tests/gpu/test_real_models.py -k keras
	$(VENV)-gpu-tensorflow/bin/pytest -m gpu tests/gpu/test_keras.py

notebooks: $(VENV)/dev-installed
	for notebook in notebooks/*.ipynb; do PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --timeout 120 $$notebook || exit 1; done

notebook-outputs: $(VENV)/dev-installed
	PATH="$(abspath $(BIN)):$$PATH" python -m tools.notebook_outputs

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(VENV)/dev-installed
	$(BIN)/python -m tools.editor_stubs

release: $(VENV)/dev-installed
	$(BIN)/python -m tools.release

bench: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.overheads

bench-card: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.card $(ARGS)

bench-gpu: $(VENV)-gpu-torch/installed
	$(VENV)-gpu-torch/bin/python -m benchmarks.gpu $(ARGS)

bench-survival: $(VENV)/dev-installed
	status=0; for name in survival hostile; do $(BIN)/python -m benchmarks.$$name $(ARGS) || status=1; done; exit $$status

bench-ways: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.hostile.ways $(ARGS)

bench-quality: $(VENV)/dev-installed | $(FASHION_MNIST)
	FASHION_MNIST=$(abspath $(FASHION_MNIST)) $(BIN)/python -m benchmarks.quality.compare $(ARGS)

bench-trainer: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.trainer

bench-lengths: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.lengths $(ARGS)

bench-ranks: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.ranks

bench-explain: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.prediction

$(FASHION_MNIST):
	@echo "Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to a folder with its four .gz files."; exit 1

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-installed: setup.cfg constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[torch]"
	touch $@

# tools/vision.py says why timm and torchvision are kept apart.
$(VENV)/dev-installed: setup.cfg constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[torch,tensorflow,jax,keras-tuner,lightning,pytorch-lightning,plot,dev]"
	$(INSTALL) --upgrade --no-deps --target $(VENV)/vision timm torchvision
	touch $@

FOR_CUDA_torch := torch lightning transformers accelerate peft datasets sentence-transformers torchvision timm
FOR_CUDA_jax := "jax[cuda12]"
FOR_CUDA_tensorflow := "tensorflow[and-cuda]"
$(VENV)-gpu-%/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable ".[keras]" pytest $(FOR_CUDA_$*)
	touch $@

$(VENV)-libraries/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable ".[lightning]" pytest \
		darts pytorch-lightning pytorch-forecasting scvi-tools
	touch $@

$(OLDEST)/installed: TORCH := $(shell grep ^torch== constraints.txt)
$(OLDEST_TORCH)/installed: TORCH := torch==2.6.0
$(OLDEST)/installed $(OLDEST_TORCH)/installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[plot,dev]" $(TORCH) $(OLDEST_RELEASES)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --upgrade --no-deps --target $(@D)/vision timm torchvision
	touch $@

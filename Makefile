PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal
OLDEST := $(abspath $(VENV))/oldest/site-packages
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist

.PHONY: demo test test-oldest test-gpu notebooks lint release bench bench-card bench-survival bench-quality bench-explain

demo: $(VENV)/demo-installed
	$(BIN)/python examples/demo.py

test: $(VENV)/dev-installed
	KERAS_BACKEND=tensorflow $(PYTEST)
	KERAS_BACKEND=jax $(PYTEST) tests/keras
	KERAS_BACKEND=torch $(PYTEST) tests/keras

test-oldest: $(VENV)/dev-installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(OLDEST) keras==3.7.0 lightning==2.4.0 pytorch-lightning==2.4.0
	PYTHONPATH=$(OLDEST) KERAS_BACKEND=tensorflow $(PYTEST) tests/keras/test_callback.py tests/keras/test_rates.py tests/lightning

test-gpu: $(VENV)/dev-installed
	$(BIN)/pytest -m gpu

notebooks: $(VENV)/dev-installed
	for notebook in notebooks/*.ipynb; do PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --timeout 120 $$notebook || exit 1; done

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

release: $(VENV)/dev-installed
	$(BIN)/python -m tests.release

bench: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.overheads

bench-card: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.card $(ARGS)

bench-survival: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.survival $(ARGS)

bench-quality: $(VENV)/dev-installed | $(FASHION_MNIST)
	FASHION_MNIST=$(abspath $(FASHION_MNIST)) $(BIN)/python -m benchmarks.quality.compare $(ARGS)

bench-explain: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.prediction

$(FASHION_MNIST):
	@echo "Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to a folder with its four .gz files."; exit 1

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-installed: setup.cfg constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[torch]"
	touch $@

# The tests use only timm's schedulers. It is kept apart, since the rest of it needs a matching torchvision.
$(VENV)/dev-installed: setup.cfg constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[torch,tensorflow,jax,keras-tuner,lightning,pytorch-lightning,plot,dev]"
	$(INSTALL) --upgrade --no-deps --target $(VENV)/timm-alone timm
	touch $@

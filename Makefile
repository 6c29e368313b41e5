PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint sample-data

demo: $(BIN)/.installed
	$(BIN)/pgdl-gan run sample_data --out out --budget 3m

# Many tests start Python, which would compile TensorFlow's modules each time if it could not cache them.
test: $(BIN)/.tools
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(BIN)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Debian's dataset-fashion-mnist. It trains only what is missing.
sample-data: $(BIN)/.installed
	$(BIN)/python sample_data/fashion_mnist_to_npz.py .venv/fashion_mnist.npz
	$(BIN)/pgdl-gan zoo .venv/fashion_mnist.npz sample_data/fashion_small.yaml --out sample_data

$(BIN)/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# KerasHub needs an older Keras than the other tests should run on, so that one lies apart, for the backbone's test.
$(BIN)/.tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target .venv/for-backbone "keras<3.16"
	touch $@ $(BIN)/.installed

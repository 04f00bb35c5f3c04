PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
WORKERS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: install bytecode demo lint test quick gpu-check docs

install: $(INSTALLED)

# pip would compile on one core, and the packages' own tests too. A few files are for another Python, and do not compile.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[audio,deepspeed,images,mlflow,optuna,quantize,tensorboard,wandb,dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/site-packages/.*/tests/' .venv/lib || true
	touch $@

demo: install
	$(BIN)/safetrain model=minilm data=demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# The tests start many processes. Under PYTHONDONTWRITEBYTECODE each would compile the package again.
bytecode: install
	$(BIN)/python -m compileall -q safetrain

test: lint bytecode
	$(PYTEST)

quick: bytecode
	$(PYTEST) -m 'not slow'

# With RUN=python it uses an environment that has the packages already, and installs nothing.
gpu-check: $(if $(RUN),,install)
	$(or $(RUN),$(BIN)/python) -m benchmarks.gpu_check $(PARTS)

docs: install
	$(BIN)/python docs/generate.py

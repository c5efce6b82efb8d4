PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
MODEL ?= sffnet
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: demo docs install install-export lint test test-fast test-slow

demo: .venv/.base
	$(BIN)/sgf demo --model $(MODEL)

install: .venv/.dev

# Exports run on the CPU, and PyPI's build of PyTorch would install gigabytes of CUDA libraries.
install-export: .venv/.base
	$(BIN)/pip install --quiet --index-url $(TORCH_CPU_INDEX) 'torch>=2.16'
	$(BIN)/pip install --quiet --editable '.[onnx]'

docs: .venv/.base
	$(BIN)/python -m sgf_jax.schema.reference > docs/config-reference.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mypy uses one core, so it runs beside the tests.
test: install
	$(MAKE) --jobs=2 --no-print-directory lint test-fast

test-fast: install
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup

test-slow: install
	$(BIN)/pytest -m slow

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# mypy reads an older NumPy's stubs: 2.6 has 63 overloads of indexing, and it tries all at each level of a[b[c]].
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --upgrade --target .venv/stubs 'numpy==2.4.*'
	$(BIN)/pip install --quiet --editable '.[dev,pytorch,onnx]'
	touch .venv/.base $@

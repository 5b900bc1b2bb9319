PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-downloads bench field

demo: $(VENV)/.examples
	$(BIN)/python examples/audit_a_script.py
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2

test-slow: $(VENV)/.test $(VENV)/.triton
	$(BIN)/pytest --numprocesses 2 -m slow

test-downloads: $(VENV)/.test
	$(BIN)/python $(INSTALL) mlxtend
	$(BIN)/pytest -m download

bench: .venv-bench/.bench
	.venv-bench/bin/python -m benchmarks.speed
	.venv-bench/bin/python -m benchmarks.small_steps
	.venv-bench/bin/python -m benchmarks.fine_tuning
	.venv-bench/bin/python -m benchmarks.sums --repeats 2
	.venv-bench/bin/python -m benchmarks.scaling
	.venv-bench/bin/python -m benchmarks.audits

field: .venv-field/.field
	.venv-field/bin/python -m field

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp file an extra, so that a second run installs nothing.
$(VENV)/.examples $(VENV)/.test: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable '.[$*]'
	touch $@

# For its interpreter. Triton has no wheels outside Linux, and its tests skip there.
$(VENV)/.triton: | $(BIN)/python
	if [ "$$(uname)" = Linux ]; then $(BIN)/python $(INSTALL) --no-deps triton; fi
	touch $@

# BackPACK asks for torchvision, which it does not need here and which would replace torch.
.venv-bench/.bench: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --editable '.[bench]'
	.venv-bench/bin/python $(INSTALL) --no-deps backpack-for-pytorch unfoldNd
	touch $@

.venv-field/.field: pyproject.toml constraints.txt field/requirements.txt
	$(PYTHON) -m venv .venv-field
	.venv-field/bin/python $(INSTALL) --editable . --requirement field/requirements.txt
	touch $@

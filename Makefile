MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
# More requirements for the set-up, such as PINS="torch==2.13.0".
PINS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install $(PINS) --editable .

.PHONY: serve chat test lint format protos

# Serve MODEL. FLAGS go to `radixmesh serve`.
serve: $(VENV)/.serve
	exec $(BIN)/radixmesh serve "$(MODEL)" $(FLAGS)

chat: $(VENV)/.serve
	exec $(BIN)/radixmesh chat $(FLAGS)

# FLAGS go to pytest.
test: $(VENV)/.dev
	$(BIN)/python -m pytest $(FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/python protos/generate.py --check  # Also runs `buf breaking`.

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: $(VENV)/.dev
	$(BIN)/python protos/generate.py

# Dependency groups need pip 25.1.
$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Radixmesh needs Python 3.11 or later: name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

$(VENV)/.serve: pyproject.toml $(VENV)/.created
	$(INSTALL)
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.created
	$(INSTALL) --group dev
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/protoc --group protoc
	touch $@ $(VENV)/.serve

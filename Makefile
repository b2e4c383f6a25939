# Every target sets up what it needs in .venv. All it takes is Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := python -m pip install --quiet --disable-pip-version-check --constraint pins.txt

.PHONY: serve demo install test test-clients test-multilingual lint format pins clean

serve: .venv/.product  ## start the proxy; options go in ARGS, as in: make serve ARGS="--profile observe"
	@exec $(BIN)/loopstop serve $(ARGS)

demo: .venv/.product  ## watch a loop being ended; needs no key
	@exec $(BIN)/loopstop demo $(ARGS)

install: .venv/.product  ## only set up .venv/bin/loopstop

test: .venv/.dev  ## tests that need PostgreSQL, nginx or Chromium skip without them, unless CI=true
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-clients: .venv/.dev  ## install every real agent framework, and run each through the proxy
	LOOPSTOP_CLIENTS=all $(BIN)/pytest tests/clients $(ARGS)

# In an environment of its own, since PyTorch is large and the product must work without it.
test-multilingual: .venv/.created  ## the sentence-transformers extra, with a multilingual model
	$(PYTHON) -m venv .venv/multilingual
	.venv/multilingual/bin/$(INSTALL) torch==2.13.0
	.venv/multilingual/bin/$(INSTALL) --editable '.[dev,sentence-transformers]' sentence-transformers==6.3.0 transformers==5.27.1
	.venv/multilingual/bin/pytest tests/embeddings/test_embedder.py -k korean --timeout 900

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/.dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

pins:  ## pin the newest versions that pyproject.toml allows
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m pip freeze --exclude-editable > pins.txt

clean:
	rm -rf .venv dist .mypy_cache .pytest_cache .ruff_cache

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Loopstop needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/.product: .venv/.created pyproject.toml hatch_build.py pins.txt
	$(BIN)/$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.created pyproject.toml hatch_build.py pins.txt
	$(BIN)/$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.product

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# The tests mostly wait, so there are more processes than cores.
PARALLEL ?= -n 4 --dist loadgroup

.PHONY: demo test test-containers lint format bench soak schema compiled

demo: $(INSTALLED)
	@$(BIN)/python -m examples.shop.demo

test: lint compiled
	$(BIN)/pytest $(PARALLEL)

test-containers: lint compiled
	@docker info >/dev/null 2>&1 || { echo "No Docker engine answers." >&2; exit 1; }
	MESSENGER_TEST_CONTAINERS=1 $(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: compiled
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks --chart

soak: compiled
	PYTHONPATH=tests $(BIN)/python -m soak

schema: $(INSTALLED)
	$(BIN)/python -c 'import json, messenger.settings.json_schema as m; \
		print(json.dumps(m.json_schema(), indent=2))' > config/messenger.schema.json

# As an installed package is. Under PYTHONDONTWRITEBYTECODE each process would compile it all again.
compiled: $(INSTALLED)
	@$(BIN)/python -m compileall -q messenger transports tests examples benchmarks

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

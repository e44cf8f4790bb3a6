PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-slow soak lint lint-page demo bench clean

test: .venv/.installed
	$(BIN)/pytest -n 4 -m 'not slow' $(ARGS)

test-slow: .venv/.integrations
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder -m slow $(ARGS)

soak: .venv/.installed
	EVERY_PAIR=1 $(BIN)/pytest -n 2 tests/same_results $(ARGS)
	SOAK_ATTEMPTS=10000 $(BIN)/pytest -s tests/scenarios/test_soak.py tests/scenarios/test_soak_of_slots.py $(ARGS)

lint: .venv/.integrations
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-page: node_modules/.installed
	node_modules/.bin/tsc
	node_modules/.bin/biome check --error-on-warnings

demo: .venv/.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo/demo.sh

bench: .venv/.integrations
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf .venv .tools node_modules dist

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[cloud,web,test,lint]'
	touch $@

.venv/.integrations: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[ray,dagster,snakemake,test-slow,bench]'
	touch $@

node_modules/.installed: package.json
	npm install --no-package-lock --no-audit --no-fund --ignore-scripts
	touch $@

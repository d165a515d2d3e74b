PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TRL := .venv/trl-1.20.0

.PHONY: demo test test-learning lint docs check-trl bench

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/vla-rl demo

test: $(READY)
	$(BIN)/pytest -q

test-learning: $(READY)
	$(BIN)/pytest -q -s -m learning

# The type that mypy infers for a mixed collection can depend on the hash seed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONHASHSEED=0 $(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(READY)
	$(BIN)/python tools/settings_page.py > docs/settings.md

# TRL is a peer to compare with, not a dependency, so it stays off the environment's own path.
$(TRL): | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ trl==1.20.0

check-trl: $(TRL)
	PYTHONPATH=$(TRL) $(BIN)/python -m tools.check_trl

bench: $(TRL)
	PYTHONPATH=$(TRL) $(BIN)/python -m tools.bench $(ARGS)

# Needs only Python 3.11 or later. `make test PYTHON=python3.13` uses another interpreter, in a
# virtual environment of its own. ARGS goes to pytest, or to the demo.
PYTHON ?= python3
WORKERS ?= 5
SEED ?= 1
PUBLIC := '' .sync .kinds .names .testing $(addprefix .controllers.,sweep release metacontroller topic)
# With no programs to find, a test that starts a control plane without saying so fails.
QUICK = FINIS_PLANE_BIN=/nonexistent $(1)/pytest --quiet --numprocesses 3 --shuffle $(SEED) \
	-m 'not plane and not long' $(ARGS)

ifeq ($(PYTHON),python3)
VENV := .venv
else
VENV := .venv-$(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
endif
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: compiled help demo quick test check docs bounds dist bench chaos lock

help:
	@echo "make demo    watch finis at work on a local control plane"
	@echo "make quick   run the checks, and the tests that need no control plane"
	@echo "make test    run all tests"
	@echo "make check   run the linter, the format check, the type checker and the import rules"
	@echo "make docs    build the manual as a site, with search and an API reference"
	@echo "make bounds  run the quick tests and the demo on the lowest and the newest dependencies"
	@echo "make dist    build a wheel and an sdist, and run the demo from each"
	@echo "make bench   run the benchmarks"
	@echo "make chaos   run the fault campaign, and the tests marked long"
	@echo "make lock    pin the dependencies again, in requirements.lock"

demo: $(VENV)/.demo
	@$(BIN)/finis demo $(ARGS)

# Tests mostly wait, so there are more workers than cores. Each starts one control plane, and runs
# one of the lanes of tests/conftest.py.
test: compiled
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup $(ARGS)

quick: compiled check
	$(call QUICK,$(BIN))

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# The site is build/site/index.html. A broken link or anchor fails the build.
docs: $(VENV)/.dev
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md docs examples deploy build/pages
	{ echo '# API reference'; printf '\n::: finis%s\n' $(PUBLIC); } > build/pages/api.md
	$(BIN)/zensical build --clean --strict

# Only finis's own dependencies are lowered: the test tools stay as they are locked.
bounds: $(BIN)/uv
	mkdir -p build
	$(BIN)/uv pip compile --quiet --group dev --constraint requirements.lock --no-deps \
		--no-strip-extras --no-header --no-annotate \
		| grep -vE '^(import-linter|kopf|mkdocs|zensical)' > build/tools.txt
	set -e; for resolution in lowest-direct highest; do \
		venv=$(CURDIR)/build/venv-$$resolution; \
		$(BIN)/uv venv --quiet --clear --python $(BIN)/python $$venv; \
		$(BIN)/uv pip install --quiet --compile-bytecode --python $$venv --resolution $$resolution \
			--all-extras --requirement pyproject.toml --editable .; \
		$(BIN)/uv pip freeze --quiet --python $$venv --exclude-editable > $$venv/own.txt; \
		$(BIN)/uv pip install --quiet --compile-bytecode --python $$venv \
			--constraint $$venv/own.txt --requirement build/tools.txt; \
		$(call QUICK,$$venv/bin); \
		$$venv/bin/finis demo; \
	done

dist: $(BIN)/uv
	$(BIN)/uv build --quiet --clear
	set -e; for package in $(CURDIR)/dist/finis-*; do \
		away=$$(mktemp -d); trap "rm -rf $$away" EXIT; \
		$(BIN)/uv venv --quiet --python $(BIN)/python $$away; \
		$(BIN)/uv pip install --quiet --python $$away "finis[testing] @ $$package"; \
		(cd $$away && bin/finis demo); rm -rf $$away; \
	done

bench: compiled
	$(BIN)/python -m bench $(ARGS)

chaos: compiled
	$(BIN)/python -m bench.chaos $(ARGS)
	$(BIN)/pytest -m long

# It keeps the pins that still fit; ARGS=--upgrade moves them all.
lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-header --no-annotate --format requirements.txt --output-file requirements.lock \
		pyproject.toml $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, each of the hundreds of processes started would compile finis anew.
compiled: $(VENV)/.dev
	@$(BIN)/python -m compileall -q src

$(BIN)/uv: | $(BIN)/pip
	$(INSTALL) uv

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "finis needs Python 3.11 or later: name one with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml requirements.lock | $(BIN)/pip
	$(INSTALL) --constraint requirements.lock --editable '.[testing]'
	@touch $@

$(VENV)/.dev: pyproject.toml requirements.lock | $(BIN)/pip
	$(INSTALL) --requirement requirements.lock --editable .
	@touch $@ $(VENV)/.demo

# Every target first installs what it needs into $(VENV). The installation is skipped when it is up to date.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: run test test-long test-emulated test-accelerators test-operations lint stubs settings install install-dev

# make run [MODEL=name-or-folder] [ARGS='--port 8080']
run: install
	@exec "$(BIN)/python" -P scripts/demo.py $(if $(MODEL),"$$MODEL") $(ARGS)

test: install-dev
	"$(BIN)/python" -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-long: install-dev
	"$(BIN)/python" -m pytest -m long --timeout 1800 --ignore tests/daybreak_engine/backends/ascend $(ARGS)
	"$(BIN)/python" -m pytest -m long --timeout 1800 tests/daybreak_engine/backends/ascend $(ARGS)

# Importing torch_npu changes torch for the whole process, so the Ascend tests run in a process of their own.
test-accelerators: install-dev
	"$(BIN)/python" -m pytest -m 'accelerator and not long' --timeout 900 --ignore tests/daybreak_engine/backends/ascend $(ARGS)
	"$(BIN)/python" -m pytest -m 'accelerator and not long' --timeout 900 tests/daybreak_engine/backends/ascend $(ARGS)

test-operations: install-dev
	"$(BIN)/python" -m pytest -m 'operations and not long' tests/operations $(ARGS)

test-emulated: install-dev
	"$(BIN)/python" -m pytest -m emulated --timeout 900 $(ARGS)

lint: install-dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	find daybreak_engine tests benchmarks \( -name '*.cpp' -o -name '*.h' \) -exec "$(BIN)/clang-format" --dry-run --Werror {} +
	"$(BIN)/python" scripts/generate_stubs.py --check
	"$(BIN)/python" scripts/generate_settings.py --check
	@if command -v buf >/dev/null; then buf lint protos; else echo "buf is not on PATH: protos not linted."; fi

stubs: install-dev
	"$(BIN)/python" scripts/generate_stubs.py

# Regenerates the option tables in docs/configuration.md and the options in the Helm chart's schema.
settings: install-dev
	"$(BIN)/python" scripts/generate_settings.py

install install-dev:
	@command -v "$(PYTHON)" >/dev/null || { echo "Install Python 3.11 or later, or name it with PYTHON=."; exit 1; }
	@"$(PYTHON)" scripts/install.py "$(VENV)" $(if $(filter install-dev,$@),--dev)

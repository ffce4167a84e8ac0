PYTHON ?= python3
PYTHON_3_13 ?= 3.13
UV := $(or $(shell command -v uv),.tools/bin/uv)
SYNC := $(UV) sync --quiet --frozen --inexact --extra server
BIN := .venv/bin
SLOW := tests/integration tests/fleet tests/viewer tests/exports tests/query/test_attributes.py tests/runtimes/test_services.py tests/runtimes/test_without_code.py

.PHONY: demo test lint bench setup setup-3.13 test-docker test-integration test-models test-native test-installs test-sanitized test-python-3.13

demo: setup
	@$(BIN)/layerscope demo

# Most tests wait on sockets and processes, so more run side by side than a small machine has cores.
test: setup
	@$(BIN)/python -m compileall -q protocol client server
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(addprefix --ignore ,$(SLOW)) $(ARGS)

# The installed program against the real Arm NN, an object store, ClickHouse and browsers.
test-integration: setup
	@$(BIN)/python -m compileall -q protocol client server
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(SLOW) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes --package typescript@5.9.3 tsc --project server/layerscope_server/viewer

# Tracy's binding needs Python 3.13. Without one, the other peers are still measured.
bench: setup
	@$(SYNC) --group bench --group native
	@if $(MAKE) --silent setup-3.13 GROUPS="--group tracy"; then \
	  export LAYERSCOPE_BENCH_TRACY_PYTHON=$(CURDIR)/.venv-3.13/bin/python; fi; \
	$(BIN)/python -m tests.benchmarks $(ARGS)

test-docker: setup
	@tests/docker/install-podman
	@$(SYNC) --group docker
	$(BIN)/pytest tests/docker $(ARGS)

# It needs PyTorch, and downloads five pretrained models, 950 MB in all.
test-models: setup
	@$(SYNC) --group models
	$(BIN)/pytest tests/models $(ARGS)

# It needs qemu-user, Arm's compilers and llama.cpp, as `.ci/run` installs them.
test-native: setup
	@$(SYNC) --group native
	$(BIN)/pytest tests/native $(ARGS)

test-installs: setup
	.ci/installs $(UV)

test-sanitized: setup
	$(BIN)/python -m tests.sanitized -q

test-python-3.13: setup-3.13
	.venv-3.13/bin/pytest -q tests/protocol tests/client tests/server/test_kernel.py

setup: | $(UV)
	@$(SYNC) --python $(PYTHON) $(EXTRA_GROUPS)

setup-3.13: | $(UV)
	@UV_PROJECT_ENVIRONMENT=.venv-3.13 $(SYNC) --python $(PYTHON_3_13) $(GROUPS)

# Debian ships venv and pip as separate packages, and either will do.
.tools/bin/uv:
	@echo "Fetching uv into .tools" >&2
	@$(PYTHON) -m venv .tools >/dev/null 2>&1 && .tools/bin/python -m pip install --quiet uv \
	  || $(PYTHON) -m pip install --quiet --upgrade --target .tools uv

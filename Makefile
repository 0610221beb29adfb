PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PYTEST_ARGS ?=
WORKERS ?= 2
PYTEST = pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder

# `make images`
REGISTRY ?= localhost
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
IMAGES ?= operator store serve build warboy rngd
BUILDER ?= $(shell docker info >/dev/null 2>&1 && echo docker || { command -v podman || echo buildah; })
BUILD_ARGS ?=
FURIOSA_APT_KEY ?=
FURIOSA_PACKAGES ?= furiosa-compiler furiosa-libnux furiosa-libhal-warboy libonnxruntime
FURIOSA_ARGS = --build-arg "FURIOSA_PACKAGES=$(FURIOSA_PACKAGES)" \
	$(if $(FURIOSA_APT_KEY),--secret "id=furiosa.conf$(COMMA)src=$(FURIOSA_APT_KEY)")
COMMA := ,

WARBOY_PYTHON := $(CURDIR)/.venv-warboy/bin/python
IN_VENV = test ! -x "$(WARBOY_PYTHON)" || export QUANTFLEET_WARBOY_PYTHON="$(WARBOY_PYTHON)"; \
	PATH="$(BIN):$$PATH" UV="$$($(PYTHON) -m hack.environments uv)" UV_SYSTEM_CERTS=1 PYTHONDONTWRITEBYTECODE=

.PHONY: help install install-warboy install-rngd demo up down test test-fast test-faults test-rngd lint format generate lock images push bench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-15s %s\n", $$1, $$2}' Makefile

install: .venv/installed ## Create .venv/ with quantfleet and the development tools

install-warboy: .venv-warboy/installed ## Create .venv-warboy/ with Furiosa's SDK, on Python 3.10

install-rngd: .venv-rngd/installed ## Create .venv-rngd/ with Furiosa's kernel compiler, fxb

.venv/installed: pyproject.toml locks/dev.txt
	@$(PYTHON) -m hack.environments main
	@touch $@

.venv-warboy/installed: pyproject.toml locks/warboy.txt
	@$(PYTHON) -m hack.environments warboy
	@mkdir -p $(@D) && touch $@

.venv-interop/installed: | .venv/installed

.venv-interop/installed .venv-rngd/installed .venv-rngd-reference/installed: .venv-%/installed: locks/%.txt
	@$(PYTHON) -m hack.environments $*
	@touch $@

demo: install install-warboy ## Quantize and serve two models on a throwaway Kubernetes, then clean up
	@$(IN_VENV) python -m hack.demo run

up: install ## Start the demo's cluster with the operator, or update it from this checkout
	@$(IN_VENV) python -m hack.demo up

down: ## Remove that cluster
	@$(PYTHON) hack/cluster down

test: lint install-warboy .venv-interop/installed ## Lint, check types and run the tests
	@$(IN_VENV) $(PYTEST) -m "not faults and not rngd" $(PYTEST_ARGS)

test-fast: install ## Run the tests that need no cluster and no download
	@$(IN_VENV) HF_HUB_OFFLINE=1 QUANTFLEET_TEST_OFFLINE=1 $(PYTEST) -m "not (slow or cluster or faults or rngd)" $(PYTEST_ARGS)

test-faults: install install-warboy ## Run the tests that are too slow for CI
	@$(IN_VENV) $(PYTEST) -m faults $(PYTEST_ARGS)

test-rngd: install install-rngd .venv-rngd-reference/installed ## Run the tests that need Furiosa's tools for RNGD
	@$(IN_VENV) $(PYTEST) -m rngd $(PYTEST_ARGS)

lint: install ## Check style, types and the import layers
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

format: install ## Format the code
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format

generate: install ## Write the files that are generated from the API's models
	"$(BIN)/quantfleet" crd >crds/quantizedmodels.yaml
	cp crds/quantizedmodels.yaml charts/quantfleet/files/
	"$(BIN)/python" -m hack.reference >docs/resource.md

lock: ## Bring locks/ in line with pyproject.toml; LOCK_ARGS=--upgrade takes newer versions
	@$(PYTHON) -m hack.environments lock $(LOCK_ARGS)

images: $(IMAGES:%=image-%) ## Build REGISTRY/quantfleet-*:TAG; FURIOSA_PACKAGES= leaves out Warboy's compiler

image-%:
	BUILDAH_LAYERS=true $(BUILDER) build --target $* --tag $(REGISTRY)/quantfleet-$*:$(TAG) \
		$(if $(filter warboy,$*),$(FURIOSA_ARGS)) $(BUILD_ARGS) .

push: images ## Build the images and push them to REGISTRY
	for image in $(IMAGES); do $(BUILDER) push $(REGISTRY)/quantfleet-$$image:$(TAG) || exit; done

bench: install install-warboy ## Run the benchmarks; BENCH_ARGS=--quick shortens them
	@for name in $$(ls benchmarks | sed -n 's/\.py$$//; /^[a-z]/p'); do \
		grep -qs '__main__' benchmarks/$$name.py || test -f benchmarks/$$name/__main__.py || continue; \
		printf '\n## %s\n\n' $$name; \
		$(IN_VENV) python -m benchmarks.$$name $(BENCH_ARGS) || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

# Each target sets up what it needs, in .venv/ and build/. See docs/development.md.

.PHONY: $(shell sed -n "s/^\([a-z-]*\):.*/\1/p" Makefile)
# The targets share one virtual environment; each build is parallel by itself.
.NOTPARALLEL:
# Of the checks, only test-cuda compiles the CUDA kernels.
lint test test-install test-scheduler: export FULMEN_CUDA ?= OFF

# A `##@` line is a heading of the help. A target without a `##` comment is shown there by its name alone.
help:
	@awk -F ':.*## ' '/^##@ / { printf "%s%s\n", (seen++ ? "\n" : ""), substr($$0, 5) } \
	  /^[a-z-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 } \
	  /^[a-z-]+:[a-z ]*$$/ && seen { sub(/:.*/, ""); names = names (count++ % 6 ? " " : "\n ") " " $$0 } \
	  END { print substr(names, 2) }' Makefile

##@ Use

demo: install ## set up, then answer a question from a long document (options: ARGS=...)
	@.venv/bin/fulmen demo $(ARGS)

install: ## set up and build; the command is then .venv/bin/fulmen
	@scripts/setup.sh
	@scripts/build.sh release

# Only the command line names a benchmark: some systems set NAME in the environment.
NAME := kernels
bench: install ## run a benchmark (NAME=list shows them all; options: ARGS=...)
	@.venv/bin/python -m bench $(NAME) $(ARGS)

##@ Develop

test: ## run the C++ and Python tests, and the examples on an installed prefix
	@scripts/setup.sh googletest mpi pkg_config test
	@scripts/test.sh

lint: ## check formatting, then run the linters and the type checker
	@scripts/setup.sh googletest dev
	@scripts/lint.sh

format: ## format all C++ and Python code
	@scripts/setup.sh format
	@scripts/lint.sh --format

clean: ## remove the builds and the virtual environment
	rm -rf build dist .venv .hypothesis .mypy_cache .pytest_cache .ruff_cache

bundle-indexer: install ## train the demo model's indexer again (Debian 12)
	@scripts/setup.sh test
	@scripts/bundle-indexer.sh $(ARGS)

##@ Further checks in CI

sanitize: ## run the C++ tests under ASan and UBSan
	@scripts/setup.sh googletest sanitizers
	@scripts/sanitize.sh

test-cuda: ## compile the CUDA kernels for every architecture, and test them on an emulator
	@scripts/setup.sh googletest machine-code nvcc sanitizers test
	@scripts/test-cuda.sh

test-install: ## install a wheel, the sdist and a git URL, and run each (ARGS=wheel: only that)
	@scripts/setup.sh package
	@scripts/test-install.sh $(ARGS)

##@ Long checks, which docs/development.md describes

tsan: ## run the threaded C++ tests under ThreadSanitizer (ARGS=all: every C++ test)
	@scripts/setup.sh googletest sanitizers
	@scripts/tsan.sh $(ARGS)

test-arm: ## cross-compile the NEON kernels, and test them under qemu (Debian or Ubuntu)
	@scripts/setup.sh arm
	@scripts/test-arm.sh

soak: install
	@scripts/setup.sh test
	@.venv/bin/python tests/python/soak.py $(ARGS)

fuzz: install
	@scripts/setup.sh googletest libfuzzer fuzz
	@scripts/fuzz.sh $(ARGS)

fuzz-http: install
	@scripts/setup.sh test fuzz
	@.venv/bin/python tests/python/fuzz_http.py $(ARGS)

test-scheduler:
	@scripts/setup.sh googletest
	@scripts/test-scheduler.sh $(ARGS)

test-plugins:
	@scripts/setup.sh googletest nvcc plugins
	@scripts/test-plugins.sh $(ARGS)

test-makers: install
	@scripts/setup.sh test
	@scripts/test-makers.sh

test-agent: install
	@scripts/setup.sh agents
	@.venv/bin/python -m bench.agent_task $(ARGS)

test-inductor: install
	@scripts/setup.sh test
	@FULMEN_TEST_BACKEND=inductor .venv/bin/pytest tests/python/test_torch_compile.py -k one_graph

test-namespaces:
	@scripts/setup.sh mpi test
	@scripts/build.sh release
	@.venv/bin/python -m pytest tests/python/namespaces.py

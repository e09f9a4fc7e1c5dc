# Each target sets up what it needs, in .venv/ and build/. See docs/development.md.

.PHONY: $(shell sed -n "s/^\([a-z-]*\):.*/\1/p" Makefile)
# The targets share one virtual environment; each build is parallel by itself.
.NOTPARALLEL:
# Of the checks, only test-cuda compiles the CUDA kernels.
lint test test-install test-scheduler: export FULMEN_CUDA ?= OFF

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' Makefile

demo: install ## set up, then answer a question from a long document (options: ARGS=...)
	@.venv/bin/fulmen demo $(ARGS)

install: ## set up and build; the command is then .venv/bin/fulmen
	@scripts/setup.sh
	@scripts/build.sh release

bench: install ## measure the indexer against this machine's peak
	@.venv/bin/fulmen bench $(ARGS)

quality: install ## measure the demo model's quality with sparse attention
	@scripts/setup.sh test
	@.venv/bin/python bench/demo_quality.py $(ARGS)

bench-memory: install ## compare peak resident memory with the plan
	@.venv/bin/python -m bench.plan_memory $(ARGS)

bench-long: install ## run a 600K-token prompt under a memory cap
	@.venv/bin/python -m bench.long_prompt $(ARGS)

bench-capture: install ## measure the trace codec, and what capture costs an engine
	@.venv/bin/python -m bench.trace_codec
	@.venv/bin/python -m bench.capture_overhead

bench-limits: install ## time the refusal of oversized input, the growth of time and memory, and a server under greedy clients
	@.venv/bin/python -m bench.limits
	@.venv/bin/python -m bench.greedy_clients

bench-serve: install ## compare the server's throughput for 1 and 16 streams
	@.venv/bin/python -m bench.serve_throughput $(ARGS)

bench-grammar: install ## measure what structured output costs the demo model's decode
	@.venv/bin/python -m bench.grammar_cost $(ARGS)

bench-torch: install ## time the PyTorch operators beside plain PyTorch
	@scripts/setup.sh test
	@.venv/bin/python -m bench.torch_ops $(ARGS)

test-inductor: install ## compile the PyTorch operators with Inductor, which `test` leaves out
	@scripts/setup.sh test
	@FULMEN_TEST_BACKEND=inductor .venv/bin/pytest tests/python/test_torch_compile.py -k one_graph

bench-transformers: install ## compare a patched transformers model with the plain one (needs 10 GiB)
	@scripts/setup.sh test
	@.venv/bin/python -m bench.transformers_patch $(ARGS)

bench-layer: install ## show where the time of one full-size DeepSeek V3.2 layer goes
	@scripts/setup.sh googletest
	@scripts/bench-layer.sh $(ARGS)

bench-pipeline: ## compare two MPI ranks with one process, and count the bytes between them
	@scripts/setup.sh mpi
	@scripts/build.sh release
	@.venv/bin/python -m bench.pipeline $(ARGS)

bench-gpu-torch: install ## time select on a GPU beside plain PyTorch
	@scripts/setup.sh test
	@.venv/bin/python -m bench.gpu_torch $(ARGS)

bench-peers: install ## time select and sparse attention beside PyTorch and ggml
	@scripts/setup.sh test
	@.venv/bin/python -m bench.peers $(ARGS)

bench-plot: install ## plot the time and memory of select against context length
	@scripts/setup.sh test plot
	@.venv/bin/python -m bench.context_plot $(ARGS)

bench-engine: install ## time the demo model, dense and sparse, beside llama.cpp
	@scripts/setup.sh gguf
	@.venv/bin/python -m bench.engine_peers $(ARGS)

test: ## run the C++ and Python tests, and the examples on an installed prefix
	@scripts/setup.sh googletest mpi pkg_config test
	@scripts/test.sh

soak: install ## run 64 unruly clients against the server for 20 minutes
	@scripts/setup.sh test
	@.venv/bin/python tests/python/soak.py $(ARGS)

test-scheduler: ## drive the scheduler and its caches through 100,000 random histories
	@scripts/setup.sh googletest
	@scripts/test-scheduler.sh $(ARGS)

fuzz: install ## run libFuzzer on each parser for 10 minutes (ARGS="SECONDS TARGET...")
	@scripts/setup.sh googletest libfuzzer fuzz
	@scripts/fuzz.sh $(ARGS)

fuzz-http: install ## send the server requests drawn from its OpenAPI schema, for 10 minutes
	@scripts/setup.sh test fuzz
	@.venv/bin/python tests/python/fuzz_http.py $(ARGS)

test-agent: install ## run OpenAI's Agents SDK through a task with tools, on a 1.7B model (downloads 3.4 GB)
	@scripts/setup.sh agents
	@.venv/bin/python -m bench.agent_task $(ARGS)

test-namespaces: ## run MPI ranks in separate network namespaces (needs root and iproute2)
	@scripts/setup.sh mpi test
	@scripts/build.sh release
	@.venv/bin/python -m pytest tests/python/namespaces.py

test-cuda: ## compile the CUDA kernels for every architecture, and test them on an emulator
	@scripts/setup.sh googletest machine-code nvcc sanitizers test
	@scripts/test-cuda.sh

test-plugins: ## test the plug-ins, flags and plans against vLLM and SGLang themselves (ARGS=vllm==0.36.0: only that)
	@scripts/setup.sh googletest nvcc plugins
	@scripts/test-plugins.sh $(ARGS)

test-makers: install ## check the layouts of weights against llama.cpp's converter, ModelOpt, AutoAWQ and AutoGPTQ
	@scripts/setup.sh test
	@scripts/test-makers.sh

test-arm: ## cross-compile the NEON kernels, and test them under qemu (Debian or Ubuntu)
	@scripts/setup.sh arm
	@scripts/test-arm.sh

sanitize: ## run the C++ tests under ASan and UBSan
	@scripts/setup.sh googletest sanitizers
	@scripts/sanitize.sh

tsan: ## run the threaded C++ tests under ThreadSanitizer (ARGS=all: every C++ test)
	@scripts/setup.sh googletest sanitizers
	@scripts/tsan.sh $(ARGS)

test-install: ## install a wheel, the sdist and a git URL into clean environments, and run them (ARGS=wheel: only that)
	@scripts/setup.sh package
	@scripts/test-install.sh $(ARGS)

lint: ## check formatting, then run the linters and the type checker
	@scripts/setup.sh googletest dev
	@scripts/lint.sh

format: ## format all C++ and Python code
	@scripts/setup.sh format
	@scripts/lint.sh --format

clean: ## remove the builds and the virtual environment
	rm -rf build dist .venv .hypothesis .mypy_cache .pytest_cache .ruff_cache

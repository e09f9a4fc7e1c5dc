"""The one entry point of the benchmarks: `make bench NAME=... ARGS=...`, which is `python -m bench NAME ARGS`."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Benchmark(NamedTuple):
    measures: str
    program: str  # a module, or a script
    needs: tuple[str, ...] = ()  # from scripts/setup.sh


BENCHMARKS = {
    "kernels": Benchmark("`fulmen bench`: the kernels against this machine's peak (the default)", "fulmen bench"),
    "peers": Benchmark("select and sparse attention beside PyTorch and ggml", "bench.peers", ("test",)),
    "plot": Benchmark("select's time and memory against the context's length", "bench.context_plot", ("test", "plot")),
    "torch": Benchmark("the PyTorch operators beside plain PyTorch", "bench.torch_ops", ("test",)),
    "gpu-torch": Benchmark("select on a GPU beside plain PyTorch", "bench.gpu_torch", ("test",)),
    "transformers": Benchmark("a patched model beside the plain one, in 10 GiB", "bench.transformers_patch", ("test",)),
    "layer": Benchmark("each part of one full-size DeepSeek V3.2 layer", "scripts/bench-layer.sh", ("googletest",)),
    "engine": Benchmark("the demo model beside llama.cpp", "bench.engine_peers", ("gguf",)),
    "sparse": Benchmark("a trained indexer's speed against dense attention", "bench.sparse_speed", ("plot",)),
    "quality": Benchmark("what sparse attention and quantised weights cost in quality", "bench.demo_quality"),
    "speculation": Benchmark("decode with and without speculation", "bench.speculation"),
    "prefixes": Benchmark("restoring a saved prefix against computing it again", "bench.saved_prefixes"),
    "grammar": Benchmark("what structured output costs decode", "bench.grammar_cost"),
    "serve": Benchmark("the server's throughput for 1 and 16 streams", "bench.serve_throughput"),
    "pipeline": Benchmark("two MPI ranks against one process, and the bytes between them", "bench.pipeline", ("mpi",)),
    "capture": Benchmark("what capture costs an engine", "bench.capture_overhead"),
    "codec": Benchmark("the size of traces, and the speed of their codec", "bench.trace_codec"),
    "memory": Benchmark("peak resident memory against the plan", "bench.plan_memory"),
    "long": Benchmark("a 600K-token prompt under a memory cap", "bench.long_prompt"),
    "limits": Benchmark("the refusal of oversized input, and the growth of time and memory", "bench.limits"),
    "greedy": Benchmark("what a greedy client costs a server's other clients", "bench.greedy_clients"),
}


def commands(benchmark: Benchmark, arguments: list[str]) -> list[list[str]]:
    steps = [["scripts/setup.sh", *benchmark.needs]] if benchmark.needs else []
    if "mpi" in benchmark.needs:  # a build without MPI lacks its module
        steps.append(["scripts/build.sh", "release"])
    python = [] if benchmark.program.endswith(".sh") else [sys.executable, "-m"]
    return [*steps, [*python, *benchmark.program.split(), *arguments]]


def main(name: str = "list", *arguments: str) -> int:
    if name not in BENCHMARKS:
        if name != "list":
            print(f"No benchmark is named {name!r}.", file=sys.stderr)
        print('Run one of these as: make bench NAME=... ARGS="..."')
        print(*(f"  {key:13} {benchmark.measures}" for key, benchmark in BENCHMARKS.items()), sep="\n")
        return 0 if name == "list" else 2
    for command in commands(BENCHMARKS[name], list(arguments)):
        if status := subprocess.run(command, cwd=ROOT, check=False).returncode:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Prefill and decode with a trained indexer, beside dense attention, at several lengths of context."""

from __future__ import annotations

import argparse
import statistics
from functools import partial
from pydoc_data.topics import topics

import fulmen
from bench.engine_peers import Rates, run_fulmen
from bench.peer.turns import median_ratio, positive, take_turns
from fulmen import _core
from fulmen.cli.demo import MODEL

Results = dict[int, dict[str, list[Rates]]]


def plot(results: Results, title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.2), layout="constrained")
    for axes, phase in zip(figure.subplots(1, 2), Rates._fields, strict=True):
        for name in ("sparse", "dense"):
            rates = [statistics.median(getattr(each, phase) for each in runs[name]) for runs in results.values()]
            axes.plot(list(results), rates, marker="o", label=name)
        axes.set(title=phase, xlabel="tokens in the prompt", ylabel="tokens a second", xlim=0, ylim=0)
        axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--indexer", default="bundled")
    parser.add_argument("--tokens", type=positive, nargs="+", default=[1024, 1536, 2048, 4096, 7800])
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--plot", metavar="PNG")
    arguments = parser.parse_args()
    load = partial(fulmen.Engine, arguments.model, threads=arguments.threads, disable_radix_cache=True)
    engines = {"dense": load(), "sparse": load(indexer=arguments.indexer)}
    print(f"{_core.cpu_name()}, {arguments.rounds} rounds; {engines['sparse'].info.summary}")
    # Real text, since the cost of sparse attention depends on where the selected positions lie.
    text = engines["dense"].tokenizer.encode("\n\n".join(topics.values())[: 8 * max(arguments.tokens)])
    for engine in engines.values():
        run_fulmen(engine, text[: max(arguments.tokens)], 1)  # maps the weights and the caches
    print(f"{'tokens':>8}" + "".join(f"{phase + ' dense':>16}{'sparse':>9}{'ratio':>8}" for phase in Rates._fields))
    results: Results = {}
    for tokens in arguments.tokens:
        turns = {name: partial(run_fulmen, each, text[:tokens], arguments.new_tokens) for name, each in engines.items()}
        results[tokens] = take_turns(turns, arguments.rounds)
        print(f"{tokens:8}", end="")
        for phase in Rates._fields:
            dense, sparse = ([getattr(each, phase) for each in runs] for runs in results[tokens].values())
            print(
                f"{statistics.median(dense):16.1f}{statistics.median(sparse):9.1f}{median_ratio(sparse, dense):7.2f}x",
                end="",
            )
        print(flush=True)
    if arguments.plot:
        plot(results, arguments.model, arguments.plot)


if __name__ == "__main__":
    main()

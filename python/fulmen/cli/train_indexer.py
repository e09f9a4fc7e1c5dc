"""Train an indexer, which makes a Llama or Qwen model's attention sparse and faster on long prompts."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from fulmen import _core
from fulmen._core import Error
from fulmen.cli.arguments import add_model, chosen_model
from fulmen.cli.outputs import check_output, model_files
from fulmen.companions import DENSE_FAMILIES
from fulmen.engine import Engine
from fulmen.hub import resolve_model
from fulmen.settings import log
from fulmen.textfile import read_text
from fulmen.tokenizer import Tokenizer
from fulmen.training.quality import measure
from fulmen.training.samples import Sample, make_samples

if TYPE_CHECKING:
    from fulmen.training.train import Recipe, Trained

_USUAL_CONTEXT = 8192


def _within(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return int(text)

    return whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a Llama or Qwen model in unquantised safetensors: a folder or a Hugging Face Hub name")
    add = parser.add_argument
    add("--text", nargs="+", action="extend", required=True, metavar="FILE", help="texts like those that it will read")
    add("--out", required=True, metavar="FILE", help="the indexer to write; FILE.partial lets a stopped run go on")
    add("--index-topk", type=_within(4, 1 << 20), metavar="K", help="its default K (default: an eighth of the context)")
    add("--context", type=_within(32, 1 << 20), metavar="N", help="tokens in a sample (default: 8192, or the model's)")
    add("--samples", type=_within(2, 1 << 16), default=16, metavar="N", help="an eighth are held out (default: 16)")
    add("--steps", type=_within(1, 1 << 30), default=400, metavar="N", help="for each layer (default: 400)")
    add("--index-heads", type=_within(1, 64), default=1, metavar="N", help="default: 1")
    add("--index-dim", type=int, choices=(32, 64, 96, 128), default=64, help="of each index head (default: 64)")
    add(
        "--share-within",
        type=float,
        default=0.01,
        metavar="SHARE",
        help="a layer takes the selection before it if that loses less than this of its attention (default: 0.01)",
    )
    add(
        "--dense-layers",
        type=int,
        nargs="*",
        action="extend",
        metavar="N",
        help="these, counted from 0, stay dense (default: those that attend almost evenly)",
    )
    add("--seed", type=_within(0, (1 << 63) - 1), default=0, metavar="N", help="default: 0")
    add("--device", help="as PyTorch names it (default: cuda if there is a GPU, else cpu)")
    add("--precision", choices=("bf16", "fp32"), help="of the model's forward pass (default: bf16 where it is fast)")
    add("--threads", type=_within(1, 4096), metavar="N", help="default: every core")


def _recipe(arguments: argparse.Namespace, context: int, layers: int) -> Recipe:
    import torch

    from fulmen.training.layer_indexer import Shape
    from fulmen.training.train import Recipe

    topk = arguments.index_topk or context // 8
    if topk > context - 8:
        raise Error(f"--index-topk is {topk}, which leaves nothing to choose in samples of {context} tokens; lower it")
    if not -1 <= arguments.share_within <= 1:
        raise Error(f"--share-within is {arguments.share_within}; it must be from -1, which never shares, to 1")
    dense = None if arguments.dense_layers is None else frozenset(arguments.dense_layers)
    if dense and not dense < set(range(layers)):
        raise Error(f"--dense-layers is {sorted(dense)}; it may name some of the layers 0 to {layers - 1}, but not all")
    try:
        device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise Error(f"--device is {arguments.device!r}, which PyTorch cannot use: {error}") from None
    is_fast = device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()
    dtype = torch.bfloat16 if arguments.precision == "bf16" or (is_fast and not arguments.precision) else torch.float32
    keep_first = min(4, topk // 8)
    shape = Shape(arguments.index_heads, arguments.index_dim, topk, keep_first, topk // 4 - keep_first)
    return Recipe(shape, arguments.steps, arguments.seed, arguments.share_within, layers, dense, device, dtype)


@contextmanager
def _progress(steps: int) -> Iterator[Callable[[int], None]]:
    """A bar, on a terminal."""
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        yield partial(bar.advance, bar.add_task("Training", total=steps))


def _print_table(
    folder: Path, out: Path, trained: Trained, recipe: Recipe, held_out: Sequence[Sample], threads: int
) -> None:
    shape = recipe.shape
    sparse: dict[str, Any] = {"indexer": out}
    rows = {
        "dense": (1.0, {}),
        "indexer": (trained.mass["indexer"], sparse),
        "window": (trained.mass["window"], sparse | {"index_window": shape.topk - shape.keep_first}),
    }
    table = Table("attention", "K", "attention mass kept", "perplexity", "facts recalled", box=None, pad_edge=False)
    log.setLevel(max(log.level, logging.WARNING))  # three engines' start-up lines would bury the table
    for name, (mass, settings) in rows.items():
        engine = Engine(folder, threads=threads, max_total_tokens=len(held_out[0].ids) + 64, **settings)
        quality = measure(engine, held_out)
        k = f"{shape.topk:,}" if settings else "all"
        table.add_row(name, k, f"{mass:.1%}", f"{quality.perplexity:.3f}", f"{quality.recalled} of {quality.answers}")
    print(f"On {len(held_out)} held-out samples of {len(held_out[0].ids):,} tokens:")
    Console().print(table)
    print(f"The best possible selection keeps {trained.mass['ceiling']:.1%}.")


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        raise Error(f"training needs {' and '.join(missing)}; install them with: pip install 'fulmen[torch]'")
    model, out = chosen_model(arguments), Path(arguments.out)
    check_output("--out", out, {f"--text {name!r}": name for name in arguments.text})
    texts = [read_text(name) for name in arguments.text]

    def check(path: Path) -> _core.EngineInfo:
        if (info := _core.check_model_config(path, _core.EngineSettings())).model_type not in DENSE_FAMILIES:
            raise Error(f"{info.model_type} has an indexer of its own; train-indexer is for Llama and Qwen")
        if _core.is_gguf(path) or "quantization_config" in read_text(path / "config.json"):
            raise Error(f"{model!r} is quantised; train on the unquantised release, whose indexer serves this one too")
        return info

    folder = resolve_model(model, revision=arguments.revision, check_config=check)
    info = check(folder)
    check_output("--out", out, model_files(folder, lambda head: b'"fulmen-indexer"' in head))
    context = arguments.context or min(_USUAL_CONTEXT, info.context_length)
    if context > info.context_length:
        raise Error(f"--context is {context}, but the model's context is {info.context_length}; lower it")
    samples = make_samples(Tokenizer(folder), texts, context, arguments.samples, arguments.seed)
    held_out = max(len(samples) // 8, 1)
    recipe = _recipe(arguments, context, info.layers)
    log.info("training on %d samples of %d tokens, on %s", len(samples) - held_out, context, recipe.device)

    import torch

    from fulmen.training.files import save_indexer
    from fulmen.training.train import train

    torch.set_num_threads(arguments.threads or torch.get_num_threads())
    with _progress(info.layers * recipe.steps) as advance:
        trained = train(folder, samples, held_out, recipe, out, advance)
    save_indexer(out, model, recipe.shape, trained.pattern, trained.progress.layers)
    trained.progress.path.unlink()
    owners = trained.pattern.count("F")
    print(f"Wrote {out}, in which {owners} of {info.layers} layers select. Use it with --indexer.", flush=True)
    _print_table(folder, out, trained, recipe, samples[-held_out:], arguments.threads or 0)

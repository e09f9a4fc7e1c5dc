"""Build tiny random-weight checkpoints of the sparse-attention families, with reference outputs.

    python -m tools.make_checkpoints --out DIR [--seed N] [--variant FILE] [--only NAME ...]

Tensor names, dtypes and config keys follow the published checkpoints. Each directory also gets
reference.safetensors (an fp32 eager run of transformers) and reference.json (seed, prompt, smallest
gaps, effect of a wrong selection). tests/checkpoints/README.md describes both.

A variant file builds other shapes in place of the built-in ones:

    {"seed": N, "fixtures": {NAME: {"prompt_length": N, "config": {...}, "drop": [KEY, ...]}}}

NAME is a built-in fixture, "config" is merged into its config.json and "drop" removes top-level
keys. Only the fixtures named are built. Written for torch 2.13 and transformers 5.17.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

from .build import build
from .configs import FIXTURES, varied


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="gets one directory per fixture")
    parser.add_argument("--seed", type=int, help="default: the variant's seed, else 1")
    parser.add_argument("--variant", type=Path, help="JSON file with other dimensions")
    parser.add_argument("--only", nargs="+", choices=list(FIXTURES), help="build just these")
    args = parser.parse_args()

    fixtures, variant = FIXTURES, {}
    if args.variant:
        variant = json.loads(args.variant.read_text(encoding="utf-8"))
        fixtures = {name: varied(FIXTURES[name], change) for name, change in variant["fixtures"].items()}
    seed = variant.get("seed", 1) if args.seed is None else args.seed

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    for name, fixture in fixtures.items():
        if not args.only or name in args.only:
            summary = build(name, fixture, args.out / name, seed)
            print(name, {key: summary[key] for key in ("smallest_gap", "cached_generate", "logit_change")}, flush=True)


if __name__ == "__main__":
    main()

"""A few rounds of RL: fulmen rolls out with capture, transformers replays and takes a gradient step,
and fulmen takes the new weights. The reward is the share of a reply that is lower-case letters.

The engine's indexer is quantised and the trainer's is not. With replay, their log-probabilities agree all the same.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from replay_rollouts import score

import fulmen
import fulmen.torch

CHECKPOINTS = Path(__file__).parents[1] / "tests" / "checkpoints"
FAMILIES = [CHECKPOINTS / name for name in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4", "minimax_m3")]
PROMPT = "Write a short story about a lighthouse keeper who counts the ships that never arrive, and begin at dusk."
NEW_TOKENS = 16


def roll_out(engine: fulmen.Engine, seed: int) -> list[dict[str, Any]]:
    replies: list[dict[str, Any]] = engine.generate(
        PROMPT,
        {"n": 12, "max_new_tokens": NEW_TOKENS, "seed": seed, "ignore_eos": True},
        return_logprob=True,
        return_indexer_topk=True,
        return_routed_experts=True,
        indexer_topk_format="trace",
    )
    return replies


def train(folder: str, rounds: int) -> None:
    engine = fulmen.Engine(
        folder,
        dtype="fp32",
        attention_config={"indexer_kv_dtype": "fp8"},
        max_total_tokens=8192,
        enable_return_indexer_topk=True,
        enable_return_routed_experts=True,
        enable_weight_updates=True,
        weight_version="0",
    )
    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model = fulmen.torch.patch(getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)).train()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for number in range(1, rounds + 1):
        replies = roll_out(engine, number)
        rewards = torch.tensor([[ord("a") <= token <= ord("z") for token in r["output_ids"]] for r in replies]).float()
        sampled = torch.tensor([[entry[0] for entry in r["meta_info"]["output_token_logprobs"]] for r in replies])
        with fulmen.torch.replay(model, traces := [fulmen.Trace.from_reply(reply) for reply in replies]):
            replayed = score(model, traces, NEW_TOKENS)
        torch.autograd.backward(-((rewards - rewards.mean()) * (replayed - sampled).exp()).mean())
        optimiser.step()
        optimiser.zero_grad()
        engine.update_weights(model.state_dict(), weight_version=str(number))

        version, mismatch = replies[0]["meta_info"]["weight_version"], (replayed.detach() - sampled).abs().max()
        print(f"{engine.info.model_type:16}{number:6}{version:>9}{rewards.mean():8.2f}{mismatch:10.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a folder (default: a tiny checkpoint of each family)")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    print(f"{'model':16}{'round':>6}{'weights':>9}{'reward':>8}{'mismatch':>10}")
    for folder in arguments.model or FAMILIES:
        train(str(folder), arguments.rounds)


if __name__ == "__main__":
    main()

"""Seeded random weights."""

import math
import zlib

import torch
from torch import Tensor

from .aliases import Json

FP32_SUFFIXES = ("correction_bias", "gate.bias", "moe.gate.weight", "attn_sink", ".ape", "_fn", "_base", "_scale")
# Attention output and the head are amplified so that one wrongly selected key shows in the logits.
AMPLIFIED_SUFFIXES = ("o_proj.weight", "wo_b.weight", "head.weight")


def generator(seed: int, label: str) -> torch.Generator:
    """An independent random stream for each label."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed}/{label}".encode()))


def random_tensor(name: str, shape: tuple[int, ...], config: Json, rng: torch.Generator) -> Tensor:
    """One tensor in its published unquantised dtype; every float is exact in bf16."""
    if name.endswith("tid2eid"):
        return torch.rand(shape[0], config["n_routed_experts"], generator=rng).argsort()[:, : shape[1]].contiguous()
    if name.endswith("norm.weight"):
        mean, std = (0.0 if config["model_type"] == "minimax_m3_vl" else 1.0), 0.2
    elif name.endswith("bias"):
        mean, std = 0.0, 0.15
    elif name.endswith("_scale"):
        mean, std = 1.0, 0.3
    elif name.endswith("attn_sink"):
        mean, std = 2.0, 1.0
    elif len(shape) == 1 or "embed" in name or name.endswith(".ape"):
        mean, std = 0.0, 1.0
    else:
        mean, std = 0.0, (2.0 if name.endswith(AMPLIFIED_SUFFIXES) else 1.0) / math.sqrt(shape[1])
    values = (mean + std * torch.randn(shape, generator=rng)).bfloat16()
    return values.float() if name.endswith(FP32_SUFFIXES) else values

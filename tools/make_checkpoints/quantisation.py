"""Block-scaled FP8 and FP4 weights, stored as DeepSeek stores them."""

import torch
from torch import Tensor

from .aliases import Json, Tensors

NEVER_QUANTISED = ("embed", "head.weight", "gate.weight", "weights_proj", "compressor", "eh_proj")
E2M1_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def block_scales(
    weight: Tensor, block: tuple[int, int], largest: float, spare_bits: int, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Power-of-two scales, per block and per element. Random headroom makes neighbouring blocks differ."""
    peak = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = ((peak / largest).log2().ceil() + torch.randint(spare_bits + 1, peak.shape, generator=rng)).exp2()
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return scales, spread[: weight.shape[0], : weight.shape[1]]


def to_fp8(weight: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """E4M3 codes, one scale per 128x128 block, and the values they stand for."""
    scales, spread = block_scales(weight, (128, 128), 448.0, 3, rng)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def to_fp4(weight: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """E2M1 codes (even column in the low nibble), one scale per 32 columns, and the values they stand for."""
    scales, spread = block_scales(weight, (1, 32), 6.0, 0, rng)
    magnitude = ((weight / spread).abs()[..., None] - E2M1_MAGNITUDES).abs().argmin(-1)
    nibbles = (magnitude + 8 * (weight < 0)).to(torch.uint8)
    packed = (nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)).view(torch.int8)
    return packed, scales, E2M1_MAGNITUDES[magnitude].copysign(weight) * spread


def quantise(weights: Tensors, config: Json, rng: torch.Generator) -> tuple[Tensors, Tensors]:
    """Return the tensors as DeepSeek stores them, and the same tensors dequantised."""
    stored: Tensors = {}
    exact = dict(weights)
    for name, weight in weights.items():
        if weight.ndim != 2 or not name.endswith(".weight") or any(part in name for part in NEVER_QUANTISED):
            stored[name] = weight
            continue
        encode = to_fp4 if config.get("expert_dtype") == "fp4" and ".experts." in name else to_fp8
        stored[name], scales, exact[name] = encode(weight.float(), rng)
        if config["model_type"] == "deepseek_v4":
            stored[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
        else:
            stored[name + "_scale_inv"] = scales
    return stored, exact

"""Runs a model a layer at a time over all samples, so that memory holds one layer's weights and activations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from fulmen.training.layer_indexer import Activations

_PROBE_COLUMNS = 256


@dataclass(frozen=True)
class Layer:
    samples: list[Activations]
    importance: Tensor  # of each head: how far its values can move the layer's output, as a share of all heads'
    probes: Tensor  # a few of its weights, by which an engine knows the model


def _attend(module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    module.seen = queries[0].transpose(0, 1), keys[0].transpose(0, 1), values[0].transpose(0, 1)
    mixed = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2), None


def _importance(values: Tensor, output: Tensor) -> Tensor:
    _, kv_heads, dim = values.shape
    by_head = output.float().view(len(output), -1, dim).transpose(0, 1)
    some = values[::16].float()
    centred = (some - some.mean(0)).transpose(0, 1).repeat_interleave(len(by_head) // kv_heads, 0)
    return ((centred @ (by_head.mT @ by_head)) * centred).sum(-1).mean(-1).sqrt()


def _probes(layer: Any) -> Tensor:
    matrices = layer.self_attn.q_proj.weight, layer.self_attn.k_proj.weight, layer.mlp.down_proj.weight
    columns = min(_PROBE_COLUMNS, *(matrix.shape[1] for matrix in matrices))
    return torch.stack([matrix[0, :columns] for matrix in matrices]).float()


@torch.no_grad()
def walk_layers(
    folder: Path, samples: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype
) -> Iterator[Layer]:
    """Each is valid until the next is asked for."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]  # or it reports the unused head
    transformers.AttentionInterface.register("fulmen_training", _attend)
    # In their stored dtype, the weights stay mapped from their files.
    model = transformers.AutoModel.from_pretrained(folder, dtype="auto", attn_implementation="fulmen_training")
    states = [model.embed_tokens(torch.tensor([ids])).to(dtype) for ids in samples]
    positions = torch.arange(len(samples[0]))[None]
    rope = tuple(part.to(device) for part in model.rotary_emb(states[0], positions))
    seen: list[Activations] = []
    while model.layers:
        layer = model.layers.pop(0)
        probes, importance = _probes(layer), torch.zeros((), device=device)
        layer.to(device, dtype)
        seen.clear()
        for state in states:
            state.copy_(layer(state.to(device), position_embeddings=rope))
            queries, keys, values = layer.self_attn.seen
            seen.append(Activations(*(x.to("cpu", torch.bfloat16).contiguous() for x in (queries, keys))))
            importance = importance + _importance(values, layer.self_attn.o_proj.weight)
        yield Layer(seen, importance / importance.sum().clamp_min(1e-30), probes)

"""One layer's indexer, and its training against that layer's own attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

_ROWS = 128  # in a step
_ROW_SPAN = 1024  # they lie this close together, so that few of the keys are hidden from any
_WARM_UP = 20
_LIFT = 6  # in the units of a logit; more would cost quantised keys their precision


@dataclass(frozen=True)
class Shape:
    heads: int
    dim: int
    topk: int
    keep_first: int
    window: int


@dataclass(frozen=True)
class Activations:
    """What a layer's attention saw of one sample, after RoPE."""

    queries: Tensor  # [tokens, heads, dim]
    keys: Tensor  # [tokens, KV heads, dim]

    def to(self, device: torch.device) -> Activations:
        return Activations(self.queries.to(device), self.keys.to(device))

    def attention(self, rows: Tensor, importance: Tensor) -> Tensor:
        """The weighted sum over heads: [rows, positions up to the last row]. One head at a time stays in the cache."""
        first, end, (_, heads, dim) = int(rows.min()), int(rows.max()) + 1, self.queries.shape
        queries, group = self.queries[rows].float() / math.sqrt(dim), heads // self.keys.shape[1]
        future = torch.where(torch.arange(first, end, device=rows.device) > rows[:, None], -math.inf, 0)
        total = queries.new_zeros(len(rows), end)
        for head, share in enumerate(importance.tolist()):
            if head % group == 0:
                keys = self.keys[:end, head // group].float().T
            logits = queries[:, head] @ keys
            logits[:, first:] += future
            total.add_(logits.softmax(-1), alpha=share)
        return total


def forced(rows: Tensor, end: int, shape: Shape) -> Tensor:
    """The positions that are not the indexer's to choose, with those that a row cannot see."""
    positions = torch.arange(end, device=rows.device)
    return (positions < shape.keep_first) | (positions > rows[:, None] - shape.window)


def kept(scores: Tensor, rows: Tensor, shape: Shape) -> Tensor:
    """What the engine would select, as a mask over positions. It also covers those that a row cannot see."""
    mask = forced(rows, scores.shape[1], shape)
    free = min(shape.topk - shape.keep_first - shape.window, scores.shape[1])
    return mask.scatter(1, scores.masked_fill(mask, -math.inf).topk(free, sorted=False).indices, True)


class _StandardisedLinear(torch.nn.Module):
    """Attention's queries and keys have a few huge dimensions, which would otherwise take all the gradient."""

    def __init__(self, inputs: Tensor, weight: Tensor, bias: float = 0) -> None:
        super().__init__()
        self.mean, self.spread = inputs.mean(0), inputs.std(0).clamp_min(1e-3)
        self.weight = torch.nn.Parameter(weight.to(inputs.device))
        self.bias = torch.nn.Parameter(torch.full_like(self.weight[:, 0], bias))

    def folded(self) -> tuple[Tensor, Tensor]:
        """As a map of the inputs as they are, in bf16. The bias makes up for that rounding."""
        weight = (self.weight / self.spread).bfloat16()
        return weight, self.bias - weight.float() @ self.mean


def scores(tensors: Mapping[str, Tensor], sample: Activations, rows: Tensor) -> Tensor:
    """score[t, s] = sum over heads of w[t] * relu(q[t] . k[s]), with all three linear in attention's own."""

    def project(name: str, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(
            x.flatten(1).float(), tensors[f"{name}.weight"].float(), tensors[f"{name}.bias"]
        )

    keys, queries = project("wk", sample.keys[: int(rows.max()) + 1]), sample.queries[rows]
    dots = project("wq", queries).view(len(rows), -1, keys.shape[1]) @ keys.T
    return torch.bmm(project("weights_proj", queries)[:, None] / math.sqrt(keys.shape[1]), dots.relu_())[:, 0]


def _first_maps(
    samples: Sequence[Activations], shape: Shape, device: torch.device, rng: torch.Generator
) -> dict[str, _StandardisedLinear]:
    """Each index head starts as the key's map, applied to some of attention's heads."""
    queries = torch.cat([each.queries[1 :: len(samples)] for each in samples]).to(device, torch.float32)
    keys = torch.cat([each.keys[1 :: len(samples)] for each in samples]).to(device, torch.float32)
    (_, heads, dim), kv_heads = queries.shape, keys.shape[1]
    key_map = torch.randn(shape.dim, kv_heads, dim, generator=rng) / math.sqrt(kv_heads * dim)
    query_map = torch.zeros(shape.heads, shape.dim, heads, dim)
    for head in range(max(heads, shape.heads)):
        query_map[head % shape.heads, :, head % heads] = key_map[:, head % heads * kv_heads // heads]
    return {
        "wk": _StandardisedLinear(keys.flatten(1), key_map.flatten(1)),
        "wq": _StandardisedLinear(queries.flatten(1), query_map.reshape(-1, heads * dim)),
        "weights_proj": _StandardisedLinear(queries.flatten(1), torch.zeros(shape.heads, heads * dim), 1),
    }


def _tensors(maps: Mapping[str, _StandardisedLinear]) -> dict[str, Tensor]:
    parts = ("weight", "bias")
    return {f"{name}.{part}": x for name, each in maps.items() for part, x in zip(parts, each.folded(), strict=True)}


def random_rows(tokens: int, shape: Shape, rng: torch.Generator) -> Tensor:
    """Of those that have a choice to make."""
    span = min(_ROW_SPAN, tokens - shape.topk)
    first = int(torch.randint(shape.topk - span // 2, tokens - span // 2 + 1, (), generator=rng))
    return min(max(first, shape.topk), tokens - span) + torch.randint(span, (_ROWS,), generator=rng)


def _lifted(tensors: dict[str, Tensor], samples: Sequence[Activations]) -> dict[str, Tensor]:
    """ReLU makes a lone head's lowest scores tie at zero, which loses their order and slows top-k. Adding one vector to
    every key raises all of a row's scores alike, so this finds the shortest that raises most rows by _LIFT."""
    inputs = torch.cat([each.queries[1 :: len(samples)] for each in samples]).flatten(1)
    queries = inputs.to(tensors["wq.bias"]) @ tensors["wq.weight"].float().T + tensors["wq.bias"]
    moments, dim = queries.T @ queries / len(queries), queries.shape[1]
    ridge = 0.1 * moments.trace() / dim * torch.eye(dim, device=queries.device)
    lift = torch.linalg.solve(moments + ridge, queries.mean(0) * _LIFT * math.sqrt(dim))
    return tensors | {"wk.bias": tensors["wk.bias"] + lift}


def train_layer(
    samples: Sequence[Activations],
    recalling: Sequence[Tensor],
    importance: Tensor,
    shape: Shape,
    steps: int,
    rng: torch.Generator,
    on_step: Callable[[], None],
) -> dict[str, Tensor]:
    """By cross-entropy against the attention on the positions that are not forced, with each head's `importance`.

    Each sample's `recalling` rows are too rare to be left to chance, so a step takes all that lie among its own.
    """
    device = importance.device
    maps = _first_maps(samples, shape, device, rng)
    matrices = [maps["wk"].weight, maps["wq"].weight]
    rest = [maps["weights_proj"].weight, *(each.bias for each in maps.values())]
    # Muon gets as far as AdamW in two thirds of the steps, and at rates that would leave AdamW's ReLUs dead.
    optimisers = torch.optim.Muon(matrices, 1e-2, 0, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, 3e-3)
    schedules = [LambdaLR(each, lambda step: min((step + 1) / _WARM_UP, 1 - step / steps)) for each in optimisers]
    for step in range(steps):
        sample = samples[step % len(samples)].to(device)
        rows, rare = random_rows(len(sample.queries), shape, rng), recalling[step % len(samples)]
        rows = torch.cat([rare[(rare >= rows.min()) & (rare <= rows.max())][: _ROWS // 2], rows])[:_ROWS].to(device)
        predicted = scores(_tensors(maps), sample, rows)
        with torch.no_grad():
            hidden = forced(rows, predicted.shape[1], shape)
            target = sample.attention(rows, importance).masked_fill_(hidden, 0)
            gradient = predicted.masked_fill(hidden, -math.inf).softmax(-1) * target.sum(-1, keepdim=True) - target
        torch.autograd.backward(predicted, gradient / len(rows))
        torch.nn.utils.clip_grad_norm_([*matrices, *rest], 1)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        on_step()
    tensors = {name: tensor.detach() for name, tensor in _tensors(maps).items()}
    return _lifted(tensors, samples) if shape.heads == 1 else tensors

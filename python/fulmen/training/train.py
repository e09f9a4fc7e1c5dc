"""Trains each layer in turn, and lets it share the selection before it where that keeps nearly as much attention."""

from __future__ import annotations

import hashlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fulmen._core import Error
from fulmen.training.files import Progress, Tensors
from fulmen.training.layer_indexer import Shape, kept, random_rows, scores, train_layer
from fulmen.training.layers import Layer, walk_layers
from fulmen.training.samples import Sample

_JUDGED_BATCHES = 8  # of rows, in the training samples and again in those held out


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    steps: int
    seed: int
    share_within: float
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class Trained:
    layers: list[Tensors]
    mass: dict[str, float]  # of attention that is kept on the held-out samples: by "indexer", "window" and "ceiling"
    progress: Progress


class _Judge:
    """Some rows of some samples, the same in every layer."""

    def __init__(self, samples: range, tokens: int, recipe: Recipe) -> None:
        rng = torch.Generator().manual_seed(recipe.seed)
        self._recipe = recipe
        self._batches = [
            (samples[i % len(samples)], random_rows(tokens, recipe.shape, rng).to(recipe.device))
            for i in range(_JUDGED_BATCHES)
        ]

    def attention(self, layer: Layer) -> list[Tensor]:
        device = self._recipe.device
        return [layer.samples[i].to(device).attention(rows, layer.importance) for i, rows in self._batches]

    def select(self, worth: Sequence[Tensor]) -> list[Tensor]:
        return [kept(each, rows, self._recipe.shape) for each, (_, rows) in zip(worth, self._batches, strict=True)]

    def select_by(self, tensors: Tensors, layer: Layer) -> list[Tensor]:
        device = self._recipe.device
        return self.select([scores(tensors, layer.samples[i].to(device), rows) for i, rows in self._batches])


def _mass(attention: Sequence[Tensor], selections: Sequence[Tensor]) -> float:
    return statistics.fmean(
        float((each * mask).sum(-1).mean()) for each, mask in zip(attention, selections, strict=True)
    )


def _positions(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], dtype=like.dtype, device=like.device).expand_as(like)


def train(
    folder: Path, samples: Sequence[Sample], held_out: int, recipe: Recipe, out: Path, advance: Callable[[int], None]
) -> Trained:
    """The last `held_out` samples are only measured. `advance` counts steps."""
    ids, used = [sample.ids for sample in samples], len(samples) - held_out
    facts = (ids, held_out, recipe.shape, recipe.steps, recipe.seed, str(recipe.dtype))
    progress = Progress(out, hashlib.sha256(repr(facts).encode()).hexdigest())
    seen, unseen = (_Judge(part, len(ids[0]), recipe) for part in (range(used), range(used, len(samples))))
    recalling = [torch.tensor(sample.recalling_rows, dtype=torch.long) for sample in samples]
    layers: list[Tensors] = []
    masses: dict[str, list[float]] = {"indexer": [], "window": [], "ceiling": []}
    seen_selection: list[Tensor] = []
    unseen_selection: list[Tensor] = []
    for number, layer in enumerate(walk_layers(folder, ids, recipe.device, recipe.dtype)):
        if number < len(progress.layers):
            if not torch.equal(progress.layers[number]["probes"], layer.probes):
                raise Error(f"{str(progress.path)!r} is from a run on another model; delete it")
            advance(recipe.steps)
        else:
            rng = torch.Generator().manual_seed(hash((recipe.seed, number)))
            own = train_layer(
                layer.samples[:used], recalling, layer.importance, recipe.shape, recipe.steps, rng, lambda: advance(1)
            )
            if not all(tensor.isfinite().all() for tensor in own.values()):
                raise Error(f"layer {number} did not train to finite numbers; check the model, or use --precision fp32")
            progress.add(own | {"probes": layer.probes})
        tensors = {name: tensor.to(recipe.device) for name, tensor in progress.layers[number].items()}
        attention, own_selection = seen.attention(layer), seen.select_by(tensors, layer)
        if layers and _mass(attention, own_selection) - _mass(attention, seen_selection) < recipe.share_within:
            layers.append({"probes": layer.probes})
        else:
            layers.append(tensors)
            seen_selection, unseen_selection = own_selection, unseen.select_by(tensors, layer)
        attention = unseen.attention(layer)
        masses["indexer"].append(_mass(attention, unseen_selection))
        masses["window"].append(_mass(attention, unseen.select([_positions(each) for each in attention])))
        masses["ceiling"].append(_mass(attention, unseen.select(attention)))
    return Trained(layers, {name: statistics.fmean(values) for name, values in masses.items()}, progress)

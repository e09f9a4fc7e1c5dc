"""Trains each layer in turn, and lets it share the selection before it where that keeps nearly as much attention."""

from __future__ import annotations

import hashlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fulmen._core import Error
from fulmen.settings import log
from fulmen.training.files import Progress, Tensors
from fulmen.training.layer_indexer import Shape, kept, random_rows, scores, train_layer
from fulmen.training.layers import Layer, walk_layers
from fulmen.training.samples import Sample

_JUDGED_BATCHES = 8  # of rows, in the training samples and again in those held out
_WORST_ROW = 10  # times the loss that is allowed on average
_DIFFUSE = 0.75  # of its attention: a layer that keeps less stays dense
_LAYERS_PER_DENSE = 10  # or a small K would leave every layer dense
_ROLES = {"F": "it selects", "S": "it shares the selection before it", "D": "it stays dense"}


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    steps: int
    seed: int
    share_within: float
    layers: int
    dense_layers: frozenset[int] | None  # None chooses the diffuse ones
    device: torch.device
    dtype: torch.dtype

    def stays_dense(self, earlier: str, mass: float) -> bool:
        """Of the layer after those with the pattern `earlier`, whose own indexer keeps `mass` of its attention."""
        if self.dense_layers is not None:
            return len(earlier) in self.dense_layers
        return mass < _DIFFUSE and earlier.count("D") < self.layers // _LAYERS_PER_DENSE


@dataclass(frozen=True)
class Trained:
    pattern: str  # a letter for each layer: F selects, S shares the selection before it, and D stays dense
    mass: dict[str, float]  # of attention that is kept on the held-out samples: by "indexer", "window" and "ceiling"
    progress: Progress


class _Judge:
    """Some rows of some samples, the same in every layer."""

    def __init__(self, batches: Sequence[tuple[int, Tensor]], recipe: Recipe) -> None:
        self._recipe = recipe
        self._batches = [(sample, rows.to(recipe.device)) for sample, rows in batches]

    def attention(self, layer: Layer) -> list[Tensor]:
        device = self._recipe.device
        return [layer.samples[i].to(device).attention(rows, layer.importance) for i, rows in self._batches]

    def select(self, worth: Sequence[Tensor]) -> list[Tensor]:
        return [kept(each, rows, self._recipe.shape) for each, (_, rows) in zip(worth, self._batches, strict=True)]

    def select_by(self, tensors: Tensors, layer: Layer) -> list[Tensor]:
        device = self._recipe.device
        return self.select([scores(tensors, layer.samples[i].to(device), rows) for i, rows in self._batches])


def _random_batches(samples: range, tokens: int, recipe: Recipe) -> list[tuple[int, Tensor]]:
    rng = torch.Generator().manual_seed(recipe.seed)
    return [(samples[i % len(samples)], random_rows(tokens, recipe.shape, rng)) for i in range(_JUDGED_BATCHES)]


def _row_masses(attention: Sequence[Tensor], selections: Sequence[Tensor]) -> Tensor:
    return torch.cat([(each * mask).sum(-1) for each, mask in zip(attention, selections, strict=True)])


def _mass(attention: Sequence[Tensor], selections: Sequence[Tensor]) -> float:
    return float(_row_masses(attention, selections).mean())


def can_share(attention: Sequence[Tensor], own: Sequence[Tensor], other: Sequence[Tensor], within: float) -> bool:
    """A selection that misses one fact in ten may lose nothing on average, so no row may lose much either."""
    losses = _row_masses(attention, own) - _row_masses(attention, other)
    return bool(losses.mean() < within and losses.max() < _WORST_ROW * within)


def _positions(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], dtype=like.dtype, device=like.device).expand_as(like)


def train(
    folder: Path, samples: Sequence[Sample], held_out: int, recipe: Recipe, out: Path, advance: Callable[[int], None]
) -> Trained:
    """The last `held_out` samples are only measured. `advance` counts steps."""
    ids, used = [sample.ids for sample in samples], len(samples) - held_out
    facts = (ids, held_out, recipe.shape, recipe.steps, recipe.seed, str(recipe.dtype))
    progress = Progress(out, hashlib.sha256(repr(facts).encode()).hexdigest())
    recalling = [torch.tensor(sample.recalling_rows, dtype=torch.long) for sample in samples]
    unseen = _Judge(_random_batches(range(used, len(samples)), len(ids[0]), recipe), recipe)
    # A layer that fetches facts may look like its neighbour on most rows, so those rows are judged apart.
    rare = [(i, rows) for i, rows in enumerate(recalling[:used]) if len(rows)][:_JUDGED_BATCHES]
    judges = [_Judge(each, recipe) for each in (_random_batches(range(used), len(ids[0]), recipe), rare) if each]
    pattern = ""
    masses: dict[str, list[float]] = {"indexer": [], "window": [], "ceiling": []}
    seen_selections: list[list[Tensor]] = []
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
        own_selections = [judge.select_by(tensors, layer) for judge in judges]
        attentions = [judge.attention(layer) for judge in judges]
        verdicts = map(partial(can_share, within=recipe.share_within), attentions, own_selections, seen_selections)
        own_mass = _mass(attentions[0], own_selections[0])
        if recipe.stays_dense(pattern, own_mass):
            pattern += "D"
        elif seen_selections and all(verdicts):
            pattern += "S"
        else:
            pattern += "F"
            seen_selections, unseen_selection = own_selections, unseen.select_by(tensors, layer)
        log.info("layer %d's indexer keeps %.1f%% of its attention: %s", number, 100 * own_mass, _ROLES[pattern[-1]])
        attention = unseen.attention(layer)
        window = unseen.select([_positions(each) for each in attention])
        for name, selection in zip(masses, (unseen_selection, window, unseen.select(attention)), strict=True):
            masses[name].append(1 if pattern[-1] == "D" else _mass(attention, selection))
    return Trained(pattern, {name: statistics.fmean(values) for name, values in masses.items()}, progress)

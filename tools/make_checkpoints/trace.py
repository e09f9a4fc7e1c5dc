"""A forward pass of transformers that records, and can alter, every top-k."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .aliases import Json

Tamper = Callable[[Tensor, int], Tensor]


def boundary_gaps(scores: Tensor, k: int) -> Tensor:
    """For each token (first axis), the distance from the k-th score to the next; inf if nothing is cut."""
    ranked = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).sort(descending=True).values
    gaps = torch.where(ranked[..., k] == -math.inf, math.inf, ranked[..., k - 1] - ranked[..., k])
    return gaps.reshape(len(scores), -1).amin(-1)


class Trace(TorchFunctionMode):
    """One uncached forward pass that records the input and result of every top-k in the model.

    `tamper` maps a layer to a function that rewrites that layer's index scores before the top-k.
    """

    def __init__(self, model: torch.nn.Module, ids: Sequence[int], tamper: dict[int, Tamper] | None = None) -> None:
        super().__init__()
        self.scores: dict[int, Tensor] = {}
        self.selected: dict[int, Tensor] = {}
        self.index_gaps = self.router_gaps = torch.full((len(ids),), math.inf)
        self._tamper = tamper or {}
        self._layer: int | None = None  # set while an indexer runs
        hooks = []
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                layer = int(name.split("layers.")[1].split(".")[0])
                hooks.append(module.register_forward_pre_hook(lambda *_, n=layer: setattr(self, "_layer", n)))
                hooks.append(module.register_forward_hook(lambda *_: setattr(self, "_layer", None)))
        with self:
            self.logits: Tensor = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        self.logit_gaps = boundary_gaps(self.logits, 1)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Json | None = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.topk and self._layer is not None:
            return self._select(self._layer, args[0], args[1])
        if func is torch.topk:  # the routers' choice of groups and of experts
            k = kwargs["k"] if "k" in kwargs else args[1]
            self.router_gaps = self.router_gaps.minimum(boundary_gaps(args[0], k))
        return func(*args, **kwargs)

    def _select(self, layer: int, scores: Tensor, k: int) -> Any:
        scores = scores.masked_fill(scores < -1e30, -math.inf)
        if layer in self._tamper:
            scores = self._tamper[layer](scores, k)
        best = scores.topk(k)
        unused = scores.shape[-1]
        ascending = best.indices.masked_fill(best.values == -math.inf, unused).sort().values
        # Drop the batch axis and put tokens first: M3 has a head axis before them.
        self.scores[layer] = scores[0].movedim(-2, 0)
        self.selected[layer] = ascending.masked_fill(ascending == unused, -1)[0].movedim(-2, 0).int()
        self.index_gaps = self.index_gaps.minimum(boundary_gaps(self.scores[layer], k))
        return best

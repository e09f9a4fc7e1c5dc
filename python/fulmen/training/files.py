"""The indexer's file, and the one that lets an interrupted run go on."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from fulmen._core import Error, write_atomically
from fulmen.training.layer_indexer import Shape

Tensors = dict[str, Tensor]


def _save(path: Path, layers: Sequence[Tensors], metadata: Mapping[str, object]) -> None:
    named = {f"layers.{i}.{name}": x.cpu().contiguous() for i, layer in enumerate(layers) for name, x in layer.items()}
    data = safetensors.torch.save(named, {key: str(value) for key, value in metadata.items()})
    # The library writes metadata in a random order, and one seed should give one file.
    size = int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8 : 8 + size]), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    write_atomically(os.fsencode(path), [data[:8], header.encode().ljust(size), data[8 + size :]])


def save_indexer(path: Path, model: str, shape: Shape, pattern: str, layers: Sequence[Tensors]) -> None:
    metadata = {
        "format": "fulmen-indexer",
        "version": 1,
        "model": model.encode(errors="backslashreplace").decode(),
        "index_n_heads": shape.heads,
        "index_head_dim": shape.dim,
        "index_topk": shape.topk,
        "index_keep_first": shape.keep_first,
        "index_window": shape.window,
        "index_topk_pattern": pattern,
    }
    used = [each if role == "F" else {"probes": each["probes"]} for role, each in zip(pattern, layers, strict=True)]
    _save(path, used, metadata)


class Progress:
    """The layers that are trained so far, in a file beside the output. `recipe` names all that they depend on."""

    def __init__(self, out: Path, recipe: str) -> None:
        self.path = out.with_name(out.name + ".partial")
        self.layers: list[Tensors] = []
        self._metadata = {"format": "fulmen-indexer-progress", "version": "1", "recipe": recipe}
        if not self.path.exists():
            return
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                is_ours = file.metadata() == self._metadata
        except safetensors.SafetensorError:
            is_ours = False
        if not is_ours:
            raise Error(
                f"{str(self.path)!r} is from a run with another model, text or options; repeat that run's command to "
                "go on with it, or delete the file"
            )
        named = safetensors.torch.load(self.path.read_bytes())
        while (prefix := f"layers.{len(self.layers)}.") + "wk.weight" in named:
            self.layers.append({name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)})

    def add(self, layer: Tensors) -> None:
        self.layers.append(layer)
        _save(self.path, self.layers, self._metadata)

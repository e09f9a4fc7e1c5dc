"""Indexer files with random maps, written and read from docs/formats.md alone."""

import json

import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file


def write_indexer(folder, path, pattern, heads=2, dim=32, **metadata):
    config, weights = json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
    rng, tensors = torch.Generator().manual_seed(1), {}
    for layer, role in enumerate(pattern):
        names = ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj")
        query, key, down = (weights[f"model.layers.{layer}.{name}.weight"] for name in names)
        tensors[f"layers.{layer}.probes"] = torch.stack([x[0, :32].float() for x in (query, key, down)])
        maps = {"wk": (dim, len(key)), "wq": (heads * dim, len(query)), "weights_proj": (heads, len(query))}
        for name, shape in maps.items() if role == "F" else ():
            tensors[f"layers.{layer}.{name}.weight"] = (torch.randn(shape, generator=rng) / shape[1] ** 0.5).bfloat16()
            tensors[f"layers.{layer}.{name}.bias"] = torch.rand(shape[0], generator=rng) + 0.5
    given = {"format": "fulmen-indexer", "version": 1, "model": config["model_type"], "index_topk_pattern": pattern}
    given |= {"index_topk": 24, "index_keep_first": 2, "index_window": 5, "index_n_heads": heads, "index_head_dim": dim}
    save_file(tensors, path, {name: str(value) for name, value in (given | metadata).items()})
    return path


def run_with_indexer(folder, path, ids):
    """transformers' logits, and the selections as masks [sparse layers, rows, positions]."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    k, first, window = (int(metadata[f"index_{name}"]) for name in ("topk", "keep_first", "window"))
    tensors, masks = load_file(path), []
    age = torch.arange(len(ids))[:, None] - torch.arange(len(ids))

    def attend(module, queries, keys, values, *_, scaling, **__):
        def project(name, x):
            weight, bias = (tensors[f"layers.{module.layer_idx}.{name}.{part}"].double() for part in ("weight", "bias"))
            return x[0].transpose(0, 1).flatten(1).double() @ weight.T + bias

        if (role := metadata["index_topk_pattern"][module.layer_idx]) == "F":
            index_keys, weights = project("wk", keys), project("weights_proj", queries)
            dots = project("wq", queries).view(*weights.shape, -1) @ index_keys.T
            scores = (weights[..., None] * dots.relu()).sum(1).masked_fill(age < window, torch.inf)
            scores[:, :first] = torch.inf
            best = scores.masked_fill(age < 0, -torch.inf).argsort(descending=True, stable=True)[:, :k]
            masks.append(torch.zeros_like(age, dtype=torch.bool).scatter(1, best, True) & (age >= 0))
        elif role == "S":
            masks.append(masks[-1])
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, age >= 0 if role == "D" else masks[-1], scale=scaling, enable_gqa=True
        )
        return mixed.transpose(1, 2), None

    transformers.AttentionInterface.register("indexed", attend)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="indexed"
    )
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy(), torch.stack(masks).numpy()

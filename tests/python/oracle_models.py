"""A tiny model of each family, built, saved and run by transformers from any config."""

import copy
import json

import torch
import transformers
from numpy.testing import assert_allclose
from support import FP32_MODE, load, random_ids

from tools.make_checkpoints.weights import generator

ABSENT = object()
IDS = random_ids(26)

_COMMON = {
    "vocab_size": 128,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_DENSE = _COMMON | {"intermediate_size": 24, "num_key_value_heads": 2}
# With this many index heads, ReLU leaves no ties at 0.
_INDEXED = _COMMON | {"q_lora_rank": 12, "index_n_heads": 24, "index_head_dim": 32, "index_topk": 4}
_ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LATENT = {
    **_INDEXED,
    **_ROUTED,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 8,
    "intermediate_size": 24,
    "first_k_dense_replace": 1,
}
_V4 = {
    **_INDEXED,
    **_ROUTED,
    "n_routed_experts": 4,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "o_groups": 2,
    "o_lora_rank": 8,
    "sliding_window": 6,
    "hc_mult": 2,
}
_M3 = {
    **_DENSE,
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "dense_intermediate_size": 20,
    "shared_intermediate_size": 12,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_layer_freq": [0, 1],
    "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
    "index_n_heads": 2,
    "index_head_dim": 32,
    "index_block_size": 4,
    "index_topk_blocks": 3,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_VISION = {"hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
FAMILIES = {
    "llama": _DENSE | {"model_type": "llama"},
    "qwen2": _DENSE | {"model_type": "qwen2"},
    "qwen3": _DENSE | {"model_type": "qwen3", "head_dim": 16},
    "v32": _LATENT | {"model_type": "deepseek_v32"},
    "glm": _LATENT | {"model_type": "glm_moe_dsa"},
    "v4": _V4 | {"model_type": "deepseek_v4"},
    "m3": _M3 | {"model_type": "minimax_m3_vl_text"},
    "m3-vl": {"model_type": "minimax_m3_vl", "text_config": _M3, "vision_config": _VISION, "projector_hidden_size": 4},
}


def config_of(family, **changes):
    """With keys of the language model's config replaced."""
    config = copy.deepcopy(FAMILIES[family])
    text = config.get("text_config", config)
    for key, value in changes.items():
        text[key] = value
        if value is ABSENT:
            del text[key]
    return config


def _auto_class(config):
    return transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM


def build(config, seed=0):
    """transformers starts with unit gains, no biases and nearly flat attention, which would hide wiring faults."""
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    model = _auto_class(config).from_config(parsed)
    for name, tensor in model.state_dict().items():
        rng = generator(seed, name)
        if not tensor.is_floating_point():
            tensor.random_(parsed.n_routed_experts, generator=rng)
        elif tensor.numel():
            spread = 1.5 / tensor.shape[-1] ** 0.5 if tensor.ndim > 1 else 0.3
            tensor.normal_(1 if name.endswith("norm.weight") else 0, spread, generator=rng)
    return model


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def save(folder, config, **options):
    """With the config as it is given, not as transformers would rewrite it."""
    build(config).save_pretrained(folder, **options)
    write_config(folder, config)
    return folder


def logits_in_fulmen(folder, **settings):
    return load(folder, max_total_tokens=256, **FP32_MODE, **settings).forward(IDS).logits


def logits_in_transformers(folder):
    model = _auto_class(json.loads((folder / "config.json").read_bytes())).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0].numpy()


def assert_same_logits(folder):
    expected = logits_in_transformers(folder)
    assert_allclose(logits_in_fulmen(folder), expected, rtol=0, atol=2e-4, equal_nan=False)

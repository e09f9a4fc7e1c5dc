"""Tensor names and shapes, as each family publishes them."""

import copy
from collections.abc import Sequence

import transformers

from .aliases import Json, Shapes

PROJ_NAMES = ("gate_proj", "up_proj", "down_proj")
W_NAMES = ("w1", "w3", "w2")


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def mlp_shapes(prefix: str, names: Sequence[str], hidden: int, width: int) -> Shapes:
    sizes = [(width, hidden), (width, hidden), (hidden, width)]
    return {f"{prefix}.{name}.weight": size for name, size in zip(names, sizes, strict=True)}


def expert_shapes(prefix: str, names: Sequence[str], hidden: int, width: int, count: int) -> Shapes:
    shapes: Shapes = {f"{prefix}.gate.weight": (count, hidden)}
    for expert in range(count):
        shapes |= mlp_shapes(f"{prefix}.experts.{expert}", names, hidden, width)
    return shapes


def latent_layer_shapes(c: Json, has_indexer: bool, dense: bool) -> Shapes:
    hidden, heads, q_rank, kv_rank = c["hidden_size"], c["num_attention_heads"], c["q_lora_rank"], c["kv_lora_rank"]
    nope, rope, value, index_dim = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"], c["index_head_dim"]
    shapes: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_a_proj.weight": (q_rank, hidden),
        "self_attn.q_a_layernorm.weight": (q_rank,),
        "self_attn.q_b_proj.weight": (heads * (nope + rope), q_rank),
        "self_attn.kv_a_proj_with_mqa.weight": (kv_rank + rope, hidden),
        "self_attn.kv_a_layernorm.weight": (kv_rank,),
        "self_attn.kv_b_proj.weight": (heads * (nope + value), kv_rank),
        "self_attn.o_proj.weight": (hidden, heads * value),
    }
    if has_indexer:
        shapes |= {
            "self_attn.indexer.wq_b.weight": (c["index_n_heads"] * index_dim, q_rank),
            "self_attn.indexer.wk.weight": (index_dim, hidden),
            "self_attn.indexer.k_norm.weight": (index_dim,),
            "self_attn.indexer.k_norm.bias": (index_dim,),
            "self_attn.indexer.weights_proj.weight": (c["index_n_heads"], hidden),
        }
    if dense:
        return shapes | mlp_shapes("mlp", PROJ_NAMES, hidden, c["intermediate_size"])
    width, experts = c["moe_intermediate_size"], c["n_routed_experts"]
    shapes["mlp.gate.e_score_correction_bias"] = (experts,)
    shapes |= expert_shapes("mlp", PROJ_NAMES, hidden, width, experts)
    return shapes | mlp_shapes("mlp.shared_experts", PROJ_NAMES, hidden, width * c["n_shared_experts"])


def latent_shapes(c: Json, with_mtp: bool) -> Shapes:
    """DeepSeek V3.2 and GLM."""
    hidden, layers = c["hidden_size"], c["num_hidden_layers"]
    table = (c["vocab_size"], hidden)
    parsed = transformers.CONFIG_MAPPING[c["model_type"]].from_dict(copy.deepcopy(c))
    indexer_types = getattr(parsed, "indexer_types", ["full"] * layers)
    shapes: Shapes = {"model.embed_tokens.weight": table}
    for layer in range(layers):
        block = latent_layer_shapes(c, indexer_types[layer] == "full", parsed.mlp_layer_types[layer] == "dense")
        shapes |= under(f"model.layers.{layer}", block)
    shapes |= {"model.norm.weight": (hidden,), "lm_head.weight": table}
    if with_mtp:
        block = latent_layer_shapes(c, has_indexer=True, dense=False) | {
            "embed_tokens.weight": table,
            "enorm.weight": (hidden,),
            "hnorm.weight": (hidden,),
            "eh_proj.weight": (hidden, 2 * hidden),
            "shared_head.norm.weight": (hidden,),
            "shared_head.head.weight": table,
        }
        shapes |= under(f"model.layers.{layers}", block)
    return shapes


def compressor_shapes(hidden: int, dim: int, ratio: int) -> Shapes:
    width = 2 * dim if ratio == 4 else dim
    projection = (width, hidden)
    return {"ape": (ratio, width), "wkv.weight": projection, "wgate.weight": projection, "norm.weight": (dim,)}


def v4_layer_shapes(c: Json, layer: int) -> Shapes:
    hidden, heads, dim, q_rank = c["hidden_size"], c["num_attention_heads"], c["head_dim"], c["q_lora_rank"]
    streams, ratio, o_width = c["hc_mult"], c["compress_ratios"][layer], c["o_groups"] * c["o_lora_rank"]
    width, experts = c["moe_intermediate_size"], c["n_routed_experts"]
    shapes: Shapes = {
        "attn.attn_sink": (heads,),
        "attn.wq_a.weight": (q_rank, hidden),
        "attn.q_norm.weight": (q_rank,),
        "attn.wq_b.weight": (heads * dim, q_rank),
        "attn.wkv.weight": (dim, hidden),
        "attn.kv_norm.weight": (dim,),
        "attn.wo_a.weight": (o_width, heads * dim // c["o_groups"]),
        "attn.wo_b.weight": (hidden, o_width),
    }
    mixes = streams * (streams + 2)
    for site in ("attn", "ffn"):
        shapes |= {
            f"{site}_norm.weight": (hidden,),
            f"hc_{site}_fn": (mixes, streams * hidden),
            f"hc_{site}_base": (mixes,),
            f"hc_{site}_scale": (3,),
        }
    if ratio:
        shapes |= under("attn.compressor", compressor_shapes(hidden, dim, ratio))
    if ratio == 4:
        shapes |= under("attn.indexer.compressor", compressor_shapes(hidden, c["index_head_dim"], ratio))
        shapes["attn.indexer.wq_b.weight"] = (c["index_n_heads"] * c["index_head_dim"], q_rank)
        shapes["attn.indexer.weights_proj.weight"] = (c["index_n_heads"], hidden)
    if layer < c["num_hash_layers"]:
        shapes["ffn.gate.tid2eid"] = (c["vocab_size"], c["num_experts_per_tok"])
    else:
        shapes["ffn.gate.bias"] = (experts,)
    shapes |= expert_shapes("ffn", W_NAMES, hidden, width, experts)
    return shapes | mlp_shapes("ffn.shared_experts", W_NAMES, hidden, width)


def v4_shapes(c: Json, with_mtp: bool) -> Shapes:
    hidden, streams, layers = c["hidden_size"], c["hc_mult"], c["num_hidden_layers"]
    tail: Shapes = {
        "hc_head_fn": (streams, streams * hidden),
        "hc_head_base": (streams,),
        "hc_head_scale": (1,),
        "norm.weight": (hidden,),
    }
    shapes: Shapes = {"embed.weight": (c["vocab_size"], hidden)}
    for layer in range(layers):
        shapes |= under(f"layers.{layer}", v4_layer_shapes(c, layer))
    shapes |= tail | {"head.weight": (c["vocab_size"], hidden)}
    if with_mtp:
        inputs: Shapes = {
            "e_proj.weight": (hidden, hidden),
            "h_proj.weight": (hidden, hidden),
            "enorm.weight": (hidden,),
            "hnorm.weight": (hidden,),
        }
        shapes |= under("mtp.0", inputs | v4_layer_shapes(c, layers) | tail)
    return shapes


def m3_layer_shapes(c: Json, layer: int) -> Shapes:
    hidden, dim, sparse = c["hidden_size"], c["head_dim"], c["sparse_attention_config"]
    q_width, kv_width = c["num_attention_heads"] * dim, c["num_key_value_heads"] * dim
    shapes: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (q_width, hidden),
        "self_attn.k_proj.weight": (kv_width, hidden),
        "self_attn.v_proj.weight": (kv_width, hidden),
        "self_attn.o_proj.weight": (hidden, q_width),
        "self_attn.q_norm.weight": (dim,),
        "self_attn.k_norm.weight": (dim,),
    }
    if sparse["sparse_attention_freq"][layer]:
        index_dim = sparse["sparse_index_dim"]
        shapes |= {
            "self_attn.index_q_proj.weight": (sparse["sparse_num_index_heads"] * index_dim, hidden),
            "self_attn.index_k_proj.weight": (index_dim, hidden),
            "self_attn.index_q_norm.weight": (index_dim,),
            "self_attn.index_k_norm.weight": (index_dim,),
        }
    if not c["moe_layer_freq"][layer]:
        return shapes | mlp_shapes("mlp", PROJ_NAMES, hidden, c["dense_intermediate_size"])
    shapes["block_sparse_moe.e_score_correction_bias"] = (c["num_local_experts"],)
    shapes |= expert_shapes("block_sparse_moe", W_NAMES, hidden, c["intermediate_size"], c["num_local_experts"])
    return shapes | mlp_shapes("block_sparse_moe.shared_experts", PROJ_NAMES, hidden, c["shared_intermediate_size"])


def m3_vision_shapes(config: Json) -> Shapes:
    """The image tower and projectors, which a text-only loader skips."""
    vision, text_width = config["vision_config"], config["text_config"]["hidden_size"]
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    projector, merge = config["projector_hidden_size"], vision["img_token_compression_config"]
    tower = "vision_tower.vision_model"
    biased: Shapes = {
        f"{tower}.pre_layrnorm": (width,),
        "multi_modal_projector.linear_1": (projector, width),
        "multi_modal_projector.linear_2": (text_width, projector),
        "patch_merge_mlp.linear_1": (projector, text_width * merge["spatial_merge_size"] ** 2),
        "patch_merge_mlp.linear_2": (text_width, projector),
    }
    block: Shapes = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    for layer in range(vision["num_hidden_layers"]):
        biased |= under(f"{tower}.encoder.layers.{layer}", block)
    kernel = (width, vision["num_channels"], merge["temporal_patch_size"], patch, patch)
    shapes: Shapes = {f"{tower}.embeddings.patch_embedding.weight": kernel}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def m3_shapes(config: Json) -> Shapes:
    c = config["text_config"]
    table = (c["vocab_size"], c["hidden_size"])
    shapes: Shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:], "lm_head.weight": table}
    for layer in range(c["num_hidden_layers"]):
        shapes |= under(f"model.layers.{layer}", m3_layer_shapes(c, layer))
    return under("language_model", shapes) | m3_vision_shapes(config)


def published_shapes(config: Json, with_mtp: bool) -> Shapes:
    if config["model_type"] == "minimax_m3_vl":
        return m3_shapes(config)
    return (v4_shapes if config["model_type"] == "deepseek_v4" else latent_shapes)(config, with_mtp)

"""The fixtures: each one's config.json, with the published keys and tiny dimensions."""

from dataclasses import dataclass, replace

from .aliases import Json

SPECIAL_TOKENS = [f"<|{word}|>" for word in ("bos", "eos", "pad", "system", "user", "assistant", "image", "video")]
BOS, EOS, PAD, SYSTEM, USER, ASSISTANT, IMAGE, VIDEO = range(256, 264)
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
MAX_POSITIONS = 1_048_576
CHAT_TEMPLATE = (
    "<|bos|>{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class Fixture:
    config: Json
    prompt_length: int
    min_index_gap: float = 5e-4
    chat_template: str | None = None


def merged(base: Json, patch: Json) -> Json:
    """Return `base` with `patch` laid over it, recursing into objects."""
    result = dict(base)
    for key, value in patch.items():
        both_objects = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_objects else value
    return result


DEEPSEEK_STYLE: Json = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "eos_token_id": EOS,
    "hidden_act": "silu",
    "hidden_size": 64,
    "index_head_dim": 128,
    "index_n_heads": 8,
    "max_position_embeddings": MAX_POSITIONS,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 4,
    "num_nextn_predict_layers": 0,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 64,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "use_cache": True,
    "vocab_size": VOCAB_SIZE,
}
LATENT_ATTENTION: Json = DEEPSEEK_STYLE | {
    "ep_size": 1,
    "first_k_dense_replace": 1,
    "index_topk": 32,
    "intermediate_size": 128,
    "moe_intermediate_size": 16,
    "moe_layer_freq": 1,
    "num_key_value_heads": 4,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
}
YARN: Json = {"type": "yarn", "factor": 256, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
QUANTISED: Json = {
    "hidden_size": 160,  # one whole 128-block and a partial one
    "num_nextn_predict_layers": 1,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}

DEEPSEEK_V32: Json = LATENT_ATTENTION | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "bos_token_id": BOS,
    "kv_lora_rank": 48,
    "n_group": 4,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 3,
    "qk_nope_head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "rope_theta": 10000,
    "topk_group": 2,
    "torch_dtype": "bfloat16",
    "v_head_dim": 32,
}
GLM_MOE_DSA: Json = LATENT_ATTENTION | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "eos_token_id": [EOS, USER],
    "head_dim": 16,  # unused; GLM-5.2 also sets it to qk_nope_head_dim
    "index_topk_pattern": None,
    "indexer_rope_interleave": True,
    "indexer_types": ["full", "full", "shared", "shared", "full"],
    "kv_lora_rank": 48,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse", "sparse"],
    "n_group": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 5,
    "pad_token_id": PAD,
    "qk_head_dim": 80,
    "qk_nope_head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
    "topk_group": 1,
    "v_head_dim": 32,
}
DEEPSEEK_V4: Json = DEEPSEEK_STYLE | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "bos_token_id": BOS,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rope_theta": 160000,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 128,
    "index_topk": 16,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_hash_layers": 2,
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "o_groups": 2,
    "o_lora_rank": 16,
    "rms_norm_eps": 1e-6,
    "rope_scaling": YARN,
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 32,
    "swiglu_limit": 1.5,  # low, so that the clamp acts
    "torch_dtype": "bfloat16",
}
MINIMAX_M3: Json = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "model_type": "minimax_m3_vl",
    "image_token_index": IMAGE,
    "video_token_index": VIDEO,
    "projector_hidden_size": 16,
    "torch_dtype": "bfloat16",
    "text_config": {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "attention_output_gate": False,
        "dense_intermediate_size": 128,
        "head_dim": 128,
        "hidden_act": "swigluoai",
        "hidden_size": 64,
        "intermediate_size": 32,
        "max_position_embeddings": MAX_POSITIONS,
        "moe_layer_freq": [0, 1, 1],
        "n_shared_experts": 1,
        "num_attention_heads": 4,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 3,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_mtp_modules": 0,
        "partial_rotary_factor": 0.5,
        "qk_norm_type": "per_head",
        "rms_norm_eps": 1e-6,
        "rope_theta": 5000000,
        "rotary_dim": 64,
        "routed_scaling_factor": 2.0,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 48,
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1, 1],
            "sparse_block_size": 16,  # 128 would leave a short prompt nothing to choose from
            "sparse_disable_index_value": [0, 1, 1],
            "sparse_index_dim": 128,
            "sparse_init_block": 0,
            "sparse_local_block": 1,
            "sparse_num_index_heads": 2,
            "sparse_score_type": "max",
            "sparse_topk_blocks": 4,
            "use_sparse_attention": True,
        },
        "swiglu_alpha": 1.702,
        "swiglu_limit": 1.5,
        "tie_word_embeddings": False,
        "use_gemma_norm": True,
        "use_qk_norm": True,
        "use_routing_bias": True,
        "vocab_size": VOCAB_SIZE,
    },
    "vision_config": {
        "model_type": "clip_vision_model",
        "hidden_act": "gelu",
        "hidden_size": 16,
        "image_size": 28,
        "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_channels": 3,
        "num_hidden_layers": 1,
        "patch_size": 2,
        "rope_theta": 10000.0,
    },
}

# At 251 tokens, V4's second 128-token entry closes during the greedy steps.
FIXTURES: dict[str, Fixture] = {
    "deepseek_v32": Fixture(DEEPSEEK_V32, 203),
    "glm_moe_dsa": Fixture(GLM_MOE_DSA, 203, chat_template=CHAT_TEMPLATE),
    "deepseek_v4": Fixture(DEEPSEEK_V4, 251),
    "minimax_m3": Fixture(MINIMAX_M3, 203, min_index_gap=3e-2),  # its scores are unscaled, hence larger
    "deepseek_v32_fp8": Fixture(
        DEEPSEEK_V32
        | QUANTISED
        | {"num_hidden_layers": 2, "intermediate_size": 272, "kv_lora_rank": 96, "n_routed_experts": 8},
        203,
    ),
    "deepseek_v4_fp4": Fixture(
        DEEPSEEK_V4
        | QUANTISED
        | {
            "expert_dtype": "fp4",
            "num_hidden_layers": 3,
            "compress_ratios": [0, 4, 128, 0],
            "num_hash_layers": 1,
            "moe_intermediate_size": 32,
            "n_routed_experts": 4,
        },
        251,
    ),
}


def varied(fixture: Fixture, change: Json) -> Fixture:
    kept = {key: value for key, value in fixture.config.items() if key not in change.get("drop", [])}
    length = change.get("prompt_length", fixture.prompt_length)
    return replace(fixture, config=merged(kept, change.get("config", {})), prompt_length=length)

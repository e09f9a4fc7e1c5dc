"""Tiny random Llama-architecture models, made and run by transformers."""

import torch
import transformers

SHAPE = {
    "vocab_size": 264,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def save_dense_model(folder, model_type, dtype=torch.float32, max_shard_size="1GB", **config):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SHAPE | config)
    )
    rng = torch.Generator().manual_seed(0)
    # transformers starts with unit gains, no biases and nearly flat attention, which would hide wiring faults.
    for name, weight in model.named_parameters():
        spread = 1.5 / weight.shape[1] ** 0.5 if weight.ndim == 2 else 0.3
        weight.data.normal_(1 if name.endswith("norm.weight") else 0, spread, generator=rng)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def load_in_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False)


def transformers_logits(folder, ids):
    return load_in_transformers(folder)(torch.tensor([ids])).logits[0].numpy()

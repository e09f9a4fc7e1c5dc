"""Writers for a checkpoint's config, weights and tokenizer."""

import json
from pathlib import Path

import torch
from safetensors.torch import save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .aliases import Json, Tensors
from .configs import BOS, EOS, MAX_POSITIONS, PAD, SPECIAL_TOKENS, Fixture


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: Tensors) -> None:
    path.write_bytes(save({name: t.contiguous().clone() for name, t in tensors.items()}, metadata={"format": "pt"}))


def write_model(directory: Path, config: Json, tensors: Tensors, shards: int = 1) -> None:
    write_json(directory / "config.json", config)
    if shards == 1:
        write_tensors(directory / "model.safetensors", tensors)
        return
    # Cut right after a quantised weight, so that its scale lands in the next shard.
    names = list(tensors)
    cuts = [i + 1 for i, name in enumerate(names) if tensors[name].dtype == torch.float8_e4m3fn]
    bounds = [0, *(cuts[len(cuts) * shard // (shards + 1)] for shard in range(1, shards)), len(names)]
    weight_map: dict[str, str] = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05d}-of-{shards:05d}.safetensors"
        part = {name: tensors[name] for name in names[bounds[shard] : bounds[shard + 1]]}
        write_tensors(directory / file, part)
        weight_map |= dict.fromkeys(part, file)
    index = {"metadata": {"total_size": sum(t.nbytes for t in tensors.values())}, "weight_map": weight_map}
    write_json(directory / "model.safetensors.index.json", index)


def write_tokenizer(directory: Path, fixture: Fixture) -> None:
    """A byte-level BPE without merges, in which a byte's id is its value."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    vocab = {chr(byte): byte for byte in visible}
    vocab |= {chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - visible))}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))
    settings: Json = {f"{role}_token": f"<|{role}|>" for role in ("bos", "eos", "pad")} | {
        "add_bos_token": False,
        "add_eos_token": False,
        "clean_up_tokenization_spaces": False,
        "model_max_length": MAX_POSITIONS,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    if fixture.chat_template:
        settings["chat_template"] = fixture.chat_template
    write_json(directory / "tokenizer_config.json", settings)
    stop = fixture.config.get("eos_token_id", EOS)
    write_json(directory / "generation_config.json", {"bos_token_id": BOS, "eos_token_id": stop, "pad_token_id": PAD})

"""Tiny models with a draft (MTP) layer, and that layer in PyTorch, from vLLM's formulas."""

import json

import torch
from oracle_models import build, config_of, write_config
from safetensors.torch import load_file, save_file

from tools.make_checkpoints.weights import generator

# With so few tokens, a random layer's guesses are often right.
VOCABULARY = 4
_ONE_LAYER = {
    "v32": {"first_k_dense_replace": 0},
    "glm": {"first_k_dense_replace": 0},
    "v4": {"compress_ratios": [0], "num_hash_layers": 0},
    "m3": {"moe_layer_freq": [1], "sparse_attention_config": {"sparse_attention_freq": [1]}},
}


def _saved_tensors(model, folder):
    model.save_pretrained(folder)
    return {name.removeprefix("model."): x.clone() for name, x in load_file(folder / "model.safetensors").items()}


def _published(family, layers, name):
    """Where a tensor of the one-layer model, or one of the layer's inputs, lies in a release."""
    own = name.removeprefix("layers.0.")
    if family == "v4":
        return f"mtp.0.{own}"
    if family == "m3":
        own = (
            f"transformer_layer.{own}"
            if own != name
            else own.replace("norm.", "final_layernorm.")
            if own == "norm.weight"
            else own
        )
        return f"model.mtp.layers.0.{own}"
    return f"model.layers.{layers}.{'shared_head.' * (own == 'norm.weight')}{own}"


class Drafting:
    def __init__(self, family, folder, **changes):
        self.family, self.folder = family, folder
        config = config_of(family, vocab_size=VOCABULARY, **changes)
        self.shares_selection = changes.get("index_share_for_mtp_iteration")
        self.trunk = build(config).eval()
        self.block = build(config | {"num_hidden_layers": 1} | _ONE_LAYER[family], seed=1).eval()
        for model in (self.trunk, self.block):
            model.set_attn_implementation("eager")
            model.set_experts_implementation("eager")
        width = config["hidden_size"]
        shapes = (
            {"e_proj": (width, width), "h_proj": (width, width)} if family == "v4" else {"eh_proj": (width, 2 * width)}
        )
        self.inputs = {
            name: torch.randn(shape, generator=generator(2, name)) / (width**0.5 if len(shape) == 2 else 2)
            for name, shape in (shapes | {"enorm": (width,), "hnorm": (width,)}).items()
        }
        own = _saved_tensors(self.block, folder) | {f"{name}.weight": x for name, x in self.inputs.items()}
        own = {name: x for name, x in own.items() if not name.startswith(("embed", "head.", "lm_head."))}
        layers = config["num_hidden_layers"]
        tensors = _saved_tensors(self.trunk, folder) | {_published(family, layers, name): x for name, x in own.items()}
        save_file(tensors, folder / "model.safetensors")
        write_config(folder, config | {"num_nextn_predict_layers": 1})
        (folder / "generation_config.json").write_text(json.dumps({}))

    def _norm(self, name, x):
        gain = self.inputs[name] + (self.family == "m3")
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.trunk.config.rms_norm_eps) * gain

    @staticmethod
    def _run(model, ids, start=None):
        """The last layer's output, and what the head reads."""
        seen = []
        hooks = [
            model.model.layers[-1].register_forward_hook(
                lambda _, __, out: seen.append(out[0] if isinstance(out, tuple) else out)
            )
        ]
        if start is not None:
            hooks.append(model.model.layers[0].register_forward_pre_hook(lambda _, args: (start[None], *args[1:])))
        normalised = model.model(input_ids=torch.tensor([ids]), use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return seen[0][0], normalised[0]

    @torch.no_grad()
    def logits(self, tokens, guesses):
        """Of the token after `tokens` and `guesses`."""
        plain, normalised = self._run(self.trunk, tokens[:-1])
        states, following = plain if self.family == "v4" else normalised, tokens[1:]
        hook = self.shares_selection and self.block.model.layers[0].self_attn.indexer.register_forward_hook(
            lambda _, __, chosen: chosen[:, torch.arange(chosen.shape[1]).clamp_max(len(tokens) - 2)]
        )
        for guess in [*guesses, None]:
            embedded = self.trunk.model.embed_tokens(torch.tensor(following))
            embedded[0] = 0
            e, h = self._norm("enorm", embedded), self._norm("hnorm", states)
            if self.family == "v4":
                start = h @ self.inputs["h_proj"].T + (e @ self.inputs["e_proj"].T)[:, None]
            else:
                start = torch.cat([e, h], -1) @ self.inputs["eh_proj"].T
            plain, normalised = self._run(self.block, following, start)
            states = torch.cat([states, (plain if self.family in ("v4", "m3") else normalised)[-1:]])
            following = [*following, guess]
        if hook:
            hook.remove()
        return self.trunk.lm_head(normalised[-1]).numpy()

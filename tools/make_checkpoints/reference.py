"""Reference outputs, on a prompt searched for so that no top-k is a close call."""

import math
from pathlib import Path

import torch
import transformers
from torch import Tensor

from .aliases import Json, Model, Tensors
from .configs import BOS, Fixture
from .files import write_tensors
from .trace import Tamper, Trace

GREEDY_TOKENS = 16
MIN_ROUTER_GAP = 1e-3
MIN_LOGIT_GAP = 1e-2
MAX_SEARCH_STEPS = 5000


def load_model(directory: Path, config: Json) -> Model:
    model_class = getattr(transformers, config["architectures"][0])
    model, report = model_class.from_pretrained(
        directory,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(report.values()):
        raise RuntimeError(f"{directory} does not load cleanly: {report}")
    return model.eval()


def prefer_recent(scores: Tensor, k: int) -> Tensor:
    """A grossly wrong selection: the latest k candidates."""
    return torch.where(scores.isfinite(), torch.arange(scores.shape[-1], dtype=scores.dtype), scores)


def swap_runner_up(scores: Tensor, k: int) -> Tensor:
    """The least wrong selection: the (k+1)-th candidate in place of the k-th."""
    values, indices = scores.topk(k + 1)
    demoted = torch.where(values[..., k:].isfinite(), -math.inf, values[..., k - 1 : k])
    return scores.scatter(-1, indices[..., k - 1 : k], demoted)


def find_sequence(model: torch.nn.Module, fixture: Fixture, rng: torch.Generator) -> list[int]:
    """A printable prompt followed by its greedy continuation, with no close call anywhere.

    The model is causal, so redrawing the first token that has a narrow gap leaves earlier tokens
    as they were. A narrow gap or a special token in the continuation redraws the prompt's end.
    """

    def draw(low: int, high: int) -> int:
        return int(torch.randint(low, high, (), generator=rng))

    length = fixture.prompt_length
    ids = [draw(32, 127) for _ in range(length)]
    for _ in range(MAX_SEARCH_STEPS):
        trace = Trace(model, ids)
        narrow = trace.index_gaps < fixture.min_index_gap
        narrow |= (trace.router_gaps < MIN_ROUTER_GAP) | (trace.logit_gaps < MIN_LOGIT_GAP)
        following = int(trace.logits[-1].argmax())
        if narrow.any() or following >= BOS:
            first = int(narrow.int().argmax()) if narrow.any() else length
            del ids[length:]
            ids[first if first < length else draw(length - 3, length)] = draw(32, 127)
            continue
        ids.append(following)
        if len(ids) == length + GREEDY_TOKENS:
            return ids
    raise RuntimeError("no prompt with wide enough gaps was found; try another seed")


def rounded(value: Tensor) -> float:
    return float(f"{float(value):.3g}")


def logit_change(model: torch.nn.Module, prompt: list[int], truth: Trace, tamper: dict[int, Tamper]) -> Json:
    """The largest logit change of each token whose selection is tampered with, summarised."""
    wrong = Trace(model, prompt, tamper)
    layer = min(tamper)
    touched = (wrong.selected[layer] != truth.selected[layer]).flatten(1).any(-1)
    change = (wrong.logits - truth.logits).abs().amax(-1)[touched]
    return {"median": rounded(change.median()), "max": rounded(change.max())}


def write_reference(directory: Path, model: Model, fixture: Fixture, ids: list[int]) -> Json:
    """Write reference.safetensors and return what was measured on the way."""
    length = fixture.prompt_length
    prompt, greedy = ids[:length], ids[length:]
    trace, whole = Trace(model, prompt), Trace(model, ids[:-1])
    tensors: Tensors = {
        "input_ids": torch.tensor(prompt, dtype=torch.int32),
        "logits": trace.logits,
        "greedy": torch.tensor(greedy, dtype=torch.int32),
        "greedy_logits": whole.logits[length - 1 :],
    }
    for layer, scores in trace.scores.items():
        tensors |= {f"scores.{layer}": scores, f"selected.{layer}": trace.selected[layer]}
    for layer, kind in enumerate(getattr(model.config, "indexer_types", [])):
        if kind == "shared":
            tensors[f"selected.{layer}"] = tensors[f"selected.{layer - 1}"]
    write_tensors(directory / "reference.safetensors", tensors)

    cached = model.generate(
        input_ids=torch.tensor([prompt]),
        attention_mask=torch.ones(1, length, dtype=torch.long),
        max_new_tokens=GREEDY_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {
        "prompt": bytes(prompt).decode("ascii"),
        "greedy": greedy,
        "smallest_gap": {
            "index": rounded(whole.index_gaps.min()),
            "router": rounded(whole.router_gaps.min()),
            "logit": rounded(whole.logit_gaps.min()),
        },
        "cached_generate": {
            "same_tokens": cached.sequences[0, length:].tolist() == greedy,
            "max_logit_difference": rounded((torch.cat(cached.logits) - tensors["greedy_logits"]).abs().max()),
        },
        "logit_change": {
            "most_recent_in_all_layers": logit_change(model, prompt, trace, dict.fromkeys(trace.scores, prefer_recent)),
            "runner_up_in_layer": {n: logit_change(model, prompt, trace, {n: swap_runner_up}) for n in trace.scores},
        },
    }

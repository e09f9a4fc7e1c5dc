"""The files that settings name beside a model: its indexer, and a model that drafts for it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path

from fulmen._core import Error
from fulmen.hub import Model
from fulmen.settings import Settings, apply_source

DENSE_FAMILIES = ("llama", "qwen2", "qwen3")  # these take an indexer from a file
BUNDLED_INDEXER = Path(__file__).with_name("indexers") / "smollm2-135m-instruct.safetensors"


def locate_companions(settings: Settings, model: Model, resolve: Callable[[str], Path]) -> Path | None:
    """Turns their names into paths, for C++. Returns the draft model's, if one is to run."""
    given = json.loads(settings.to_json())
    for name in ("indexer", "prefix_cache_dir"):
        is_bundled = name == "indexer" and given[name].lower() == "bundled"
        apply_source(settings, [(name, BUNDLED_INDEXER if is_bundled else os.path.expanduser(given[name]))])  # noqa: PTH111
    draft, method = given["speculative_config.model"], given["speculative_config.method"].lower()
    if draft == os.fspath(model) and method not in ("draft_model", "standalone"):
        # Both engines take the model's own name for its draft layers.
        apply_source(settings, [("speculative_config", {"model": "", "method": method or "mtp"})])
    if not settings.has_draft_model:
        return None
    try:
        path = resolve(draft)
    except Error as error:
        raise Error(f"speculative_config.model: {error}") from None
    apply_source(settings, [("speculative_config.model", path)])
    return path


def check_same_tokenizer(model: Path, draft: Path) -> None:
    """Another would only make every draft wrong, but nobody means that. Either may have tokens past the other's."""
    from fulmen.tokenizer import Tokenizer, has_tokenizer  # a plan should not wait for this import

    if not (has_tokenizer(model) and has_tokenizer(draft)):
        return
    ours, theirs = Tokenizer(model), Tokenizer(draft)
    token = 0
    while None not in (spellings := (ours.spelling(token), theirs.spelling(token))):
        if spellings[0] != spellings[1] and not (
            spellings[0] in ours.control_tokens and spellings[1] in theirs.control_tokens
        ):
            raise Error(
                f"speculative_config.model has another tokenizer: token {token} is {spellings[1]!r} there and "
                f"{spellings[0]!r} in the model; choose a draft model of the same family, or the method ngram"
            )
        token += 1

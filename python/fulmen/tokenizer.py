"""Text to token ids and back, from a model folder's tokenizer.json or a GGUF file."""

import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import tokenizers

from fulmen._core import Error, is_gguf
from fulmen.textfile import read_json_object, read_model_text

_MAX_TOKEN_ID = 2**32 - 1
_LONG_TEXT = 8192
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Dropout is left out: it is for training, and would give a prompt other ids each time.
_BPE_OPTIONS = (
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "byte_fallback",
    "ignore_merges",
)
# Such as <think>, and DeepSeek's role tokens, which are not marked as special.
_MARKUP = re.compile(r"[^\w\s].*\w.*[^\w\s]")
# A model writes these within its own turn, and a system message may teach it to. They open no turn.
WITHIN_A_TURN = re.compile(r"\W+(\w+:)?(think|tool_call|arg_key|arg_value|DSML|minimax|python_tag)\W+")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = sorted(set(range(0x100)) - visible)
    return {chr(byte): byte for byte in visible} | {chr(0x100 + rank): byte for rank, byte in enumerate(hidden)}


_BYTE_OF_LETTER = _byte_level_alphabet()


def _gguf() -> Any:
    return import_module("fulmen.gguf_tokenizer")  # pydantic is slow to import


def has_tokenizer(folder: Path) -> bool:
    return bool(_gguf().has_vocabulary(folder)) if is_gguf(folder) else (folder / "tokenizer.json").exists()


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, which is optional. Older models keep their special tokens in a file apart."""
    if is_gguf(folder):
        return dict(_gguf().read_config(folder))
    config_path, map_path = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
    config = read_json_object(config_path) if config_path.exists() else {}
    if "added_tokens_decoder" not in config and map_path.exists():
        config |= read_json_object(map_path)
    return config


def named_special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like, by name."""
    entries = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        entries |= config["extra_special_tokens"]
    texts = {name: _content(entry) for name, entry in entries.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class Tokenizer:
    """A model's tokenizer. It never truncates or pads.

    As in transformers 5, tokenizer.json alone decides whether BOS or EOS is added:
    `add_bos_token` and `add_eos_token` in tokenizer_config.json have no effect beside it.
    The file also decides how text is split, where AutoTokenizer may swap in the rules of `tokenizer_class`.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        config = read_tokenizer_config(self._folder)
        with _explained_failures(self._folder):
            self._backend, description = _load_backend(self._folder, config)
        eos = named_special_tokens(config).get("eos_token")
        self.eos_token_id: int | None = None if eos is None else self._backend.token_to_id(eos)
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        unknown = description["model"].get("unk_token")
        self.control_tokens: dict[str, int] = {
            token.content: token_id
            for token_id, token in added.items()
            if (token.special or _MARKUP.fullmatch(token.content)) and token.content not in ("", unknown)
        }
        decoder = description.get("decoder") or {"decoders": []}
        steps = {step["type"] for step in decoder.get("decoders", [decoder])}
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. Text from a chat template already has its special tokens: do not add them again."""
        return list(self._encode(text, add_special_tokens, offsets=False).ids)

    def encode_with_offsets(
        self, text: str, *, add_special_tokens: bool = True
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and each token's `(start, end)` in characters; `(0, 0)` for a token that was added."""
        encoding = self._encode(text, add_special_tokens, offsets=True)
        return encoding.ids, encoding.offsets

    def encode_chat_text(
        self, text: str, stand_ins: Mapping[str, str] | None = None, *, offsets: bool
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of a rendered chat, and their offsets if asked for.

        With `stand_ins`, a control token counts only where the stand-in for its first character begins it.
        """
        backend, true_ids = (self._backend, {}) if stand_ins is None else self._respelt(stand_ins)
        encoding = self._encode(text, False, offsets=offsets, backend=backend)
        ids = [true_ids.get(token, token) for token in encoding.ids] if true_ids else encoding.ids
        return ids, encoding.offsets if offsets else []

    def _respelt(self, stand_ins: Mapping[str, str]) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer over the same model, and our ids for its added tokens."""
        backend = tokenizers.Tokenizer(self._backend.model)
        for part in ("normalizer", "pre_tokenizer"):
            if (step := getattr(self._backend, part)) is not None:
                setattr(backend, part, step)
        added = self._backend.get_added_tokens_decoder()
        for token_id, token in added.items():
            if (text := token.content) in self.control_tokens:
                added[token_id] = tokenizers.AddedToken(
                    stand_ins[text[0]] + text[1:], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(token.content): token_id for token_id, token in added.items()}

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Invalid bytes become U+FFFD; ids that only pad the model's vocabulary have no text."""
        checked = [_checked_id(token_id) for token_id in ids]
        if self._byte_fallback:
            # The library would replace a whole run of byte tokens, valid characters too, for one stray byte.
            return b"".join(self._pieces(checked, skip_special_tokens)).decode(errors="replace")
        return self._decode(checked, skip_special_tokens)

    def spelling(self, token_id: int) -> str | None:
        """The token as the vocabulary lists it."""
        spelt: str | None = self._backend.id_to_token(_checked_id(token_id))
        return spelt

    def token_bytes(self, token_id: int, previous_id: int | None, *, skip_special_tokens: bool = True) -> bytes | None:
        """The bytes that a token adds to the decoded text, or None if decoding skips it.

        `previous_id` is the last token that was not skipped; it decides about a leading space.
        """
        token_id = _checked_id(token_id)
        token: str | None = self._backend.id_to_token(token_id)
        if token is None or (skip_special_tokens and token_id in self._special_ids):
            return None
        if self._byte_level:
            spells_bytes = all(letter in _BYTE_OF_LETTER for letter in token)
            return bytes(_BYTE_OF_LETTER[letter] for letter in token) if spells_bytes else token.encode()
        context = [] if previous_id is None else [previous_id]
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(token)):
            byte = bytes.fromhex(match[1])
            if context or not byte.isascii():  # the decoder may strip a space that opens the text
                return byte
        return self._decode([*context, token_id])[len(self._decode(context)) :].encode()

    def last_shown(self, ids: Any, *, skip_special_tokens: bool = True) -> int | None:
        """The last of a prompt's tokens that decoding does not skip: the `previous_id` of the reply's first."""
        for token_id in map(int, reversed(ids)):
            skipped = skip_special_tokens and token_id in self._special_ids
            if not skipped and self._backend.id_to_token(token_id) is not None:
                return token_id
        return None

    def _decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        with _explained_failures(self._folder):
            return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens)) if ids else ""

    def _pieces(self, ids: list[int], skip_special_tokens: bool) -> Iterator[bytes]:
        previous_id = None
        for token_id in ids:
            piece = self.token_bytes(token_id, previous_id, skip_special_tokens=skip_special_tokens)
            if piece is not None:
                previous_id = token_id
                yield piece

    def _encode(
        self, text: str, add_special_tokens: bool, *, offsets: bool, backend: tokenizers.Tokenizer | None = None
    ) -> tokenizers.Encoding:
        backend = backend or self._backend
        if not isinstance(text, str):
            raise Error(f"the text to encode must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(
                f"the text has a lone surrogate, U+{ord(text[error.start]):04X}, at character {error.start}; "
                "it was cut inside a character or is not UTF-8, so remove that or convert the text to UTF-8"
            ) from None
        encoding: tokenizers.Encoding
        with _explained_failures(self._folder):
            if len(text) < _LONG_TEXT:
                encoding = backend.encode(text, add_special_tokens=add_special_tokens)
            else:  # only the batch calls release the GIL, but they start a pool of threads
                encode_batch = backend.encode_batch if offsets else backend.encode_batch_fast
                (encoding,) = encode_batch([text], add_special_tokens=add_special_tokens)
        return encoding


@contextmanager
def _explained_failures(folder: Path) -> Iterator[None]:
    """A bad file may load, and fail only on some text. The library raises Exception, or panics with a BaseException."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        path = str(folder if is_gguf(folder) else folder / "tokenizer.json")
        raise Error(f"{path!r} is not a valid tokenizer ({error!s:.300}); download it again") from None


def _load_backend(folder: Path, config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer, and the JSON that it was read from."""
    if not is_gguf(folder) and not has_tokenizer(folder):
        raise Error(f"{str(folder)!r} has no tokenizer.json; copy the model's own there, or work with token ids")
    text = _gguf().read_json(folder) if is_gguf(folder) else read_model_text(folder / "tokenizer.json")
    backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
    description = json.loads(text)
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model = _without_word_cache(description["model"])
    try:
        _add_configured_tokens(backend, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(
            f"{str(folder / 'tokenizer_config.json')!r} has malformed added or special tokens ({error!r}); "
            "repair it or download it again"
        ) from None
    return backend, description


def _without_word_cache(model: dict[str, Any]) -> tokenizers.models.BPE:
    """The library would keep 10,000 words for each thread, outside the memory plan, to save under 1 us a token."""
    merges: list[Any] = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    options = {name: model[name] for name in _BPE_OPTIONS if model.get(name) is not None}
    return tokenizers.models.BPE(model["vocab"], merges, cache_capacity=0, **options)


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Some models declare tokens in tokenizer_config.json only."""
    declared = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([_added_token(entry) for _, entry in declared])

    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = list(named_special_tokens(config).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            special += map(_content, config[key])
    backend.add_special_tokens([text for text in special if text not in known])


def _added_token(entry: dict[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        entry["content"], **{flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
    )


def _content(entry: Any) -> Any:
    """A config gives a token as its text, or as an object with flags."""
    return entry.get("content") if isinstance(entry, dict) else entry


def _checked_id(token_id: int) -> int:
    try:
        index = operator.index(token_id)
    except TypeError:
        raise Error(f"a token id must be an integer, not {token_id!r}") from None
    if not 0 <= index <= _MAX_TOKEN_ID:
        raise Error(f"token id {index} is outside 0..{_MAX_TOKEN_ID}; remove any padding before decoding")
    return index

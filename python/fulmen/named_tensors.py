"""A trainer's tensors, as the bytes that the C++ engine takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fulmen._core import Error

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

# NumPy and PyTorch name these alike.
_DTYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "int8": "I8",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
}


def _as_bytes(name: Any, tensor: Any) -> tuple[str, str, list[int], Any]:
    if not isinstance(name, str) or not hasattr(tensor, "dtype"):
        raise Error(f"the update holds {name!r:.80} as a {type(tensor).__name__}; map names to arrays or tensors")
    if (dtype := _DTYPES.get(str(tensor.dtype).removeprefix("torch."))) is None:
        raise Error(f"tensor {name!r:.80} is {tensor.dtype}; it must be one of {', '.join(_DTYPES)}")
    if not hasattr(tensor, "detach"):
        return name, dtype, list(tensor.shape), tensor.ravel().view("uint8")
    import torch

    return name, dtype, list(tensor.shape), tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def as_bytes(tensors: NamedTensors) -> list[tuple[str, str, list[int], Any]]:
    """Each name with its dtype, its shape and a flat view of its bytes."""
    pairs = list(
        tensors.items() if isinstance(tensors, Mapping) else tensors if isinstance(tensors, Iterable) else [None]
    )
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise Error(
            f"weights is a {type(tensors).__name__}; give a folder, a state_dict(), or pairs of a name and a tensor"
        )
    return [_as_bytes(*pair) for pair in pairs]

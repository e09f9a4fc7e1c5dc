"""Type names that the other modules share."""

from typing import Any, TypeAlias

from torch import Tensor

Json = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, Tensor]
# A transformers model: its class is looked up by name, and their common base does not declare `generate`.
Model: TypeAlias = Any

"""fulmen for PyTorch. See docs/pytorch.md and docs/cuda.md."""

from fulmen.torch import cuda
from fulmen.torch.flash_mla import FlashMLASchedMeta, flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from fulmen.torch.hf.patching import patch, replay, unpatch
from fulmen.torch.ops import (
    cp_gather_indexer_k_quant_cache,
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_num_sms,
    get_paged_mqa_logits_metadata,
    indexer_k_quant_and_cache,
    paged_select,
    select,
    top_k_per_row_decode,
    top_k_per_row_prefill,
)
from fulmen.torch.trace_batch import TraceBatch

__all__ = [
    "FlashMLASchedMeta",
    "TraceBatch",
    "cp_gather_indexer_k_quant_cache",
    "cuda",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mla_metadata",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "indexer_k_quant_and_cache",
    "paged_select",
    "patch",
    "replay",
    "select",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "unpatch",
]

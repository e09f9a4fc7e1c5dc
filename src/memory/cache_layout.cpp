#include "memory/cache_layout.h"

namespace fulmen {
namespace {

/// FlashMLA reads V4's packed pages at strides of its plain row.
constexpr int64_t kPackedStride = 576;

KvDtype row_dtype_of(const ModelDescription& model, KvDtype dtype) {
  if (dtype != KvDtype::fp8_ds_mla || model.cache_kind == CacheKind::latent) return dtype;
  if (model.cache_kind == CacheKind::compressed) return KvDtype::fp8_ds_v4;
  fail("kv_cache_dtype fp8_ds_mla is for latent attention, which ", model.model_type, " does not have; use fp8");
}

}  // namespace

CacheLayout::CacheLayout(const ModelDescription& model, std::span<const LayerSpec> layers,
                         const CacheFormat& cache_format)
    : format(cache_format), row_dtype(row_dtype_of(model, format.kv_dtype)) {
  const int64_t width = model.kv.width() / model.kv.kv_heads * ceil_div(model.kv.kv_heads, format.kv_shards);
  const int64_t row_bytes = kv_row_bytes(row_dtype, width, model.kv_rope_dim);
  const int64_t stride = row_dtype == KvDtype::fp8_ds_v4 ? kPackedStride : 1;
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    const LayerSpec& spec = layers[layer];
    const int64_t rows = spec.compression > 0 ? ceil_div(format.page_size, spec.compression) : 0;
    if (rows > 0) {
      const int64_t multiple = format.page_size % spec.compression == 0 ? stride : 1;
      pools.push_back({PoolKind::attention, layer, row_bytes, spec.compression,
                       round_up(checked_product("a page", rows, row_bytes), multiple)});
    }
    if (spec.indexer == IndexerRole::owner) {
      const int64_t bytes = key_bytes(format.key_dtype, model.indexer.dim).total();
      pools.push_back({PoolKind::indexer, layer, bytes, spec.compression, rows * bytes});
    }
    if (spec.window > 0)
      pools.push_back(
          {PoolKind::window, layer, row_bytes, 0, 0, round_up((spec.window + format.draft_rows) * row_bytes, stride)});
    if (const int64_t bytes = 4 * spec.state_width; spec.state_rows > 0) {
      pools.push_back({PoolKind::state, layer, bytes, 0, 0, (spec.state_rows + format.draft_rows) * bytes});
    }
  }
  for (const CachePool& pool : pools) {
    page_bytes += pool.page_bytes;
    request_bytes += pool.request_bytes;
  }
}

}  // namespace fulmen

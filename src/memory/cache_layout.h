#pragma once

#include <span>
#include <vector>

#include "family/description.h"
#include "fulmen/dtype.h"

namespace fulmen {

struct CacheFormat {
  KvDtype kv_dtype = KvDtype::bf16;
  KeyDtype key_dtype = KeyDtype::fp8;
  int64_t page_size = 64;
  int64_t kv_shards = 1;  ///< ranks that divide the KV heads; a latent is never divided
  /// More rows in each ring, so that the tokens of a rejected draft overwrite none that is still needed.
  int64_t draft_rows = 0;
};

enum class PoolKind : uint8_t { attention, indexer, window, state };

/// One layer's share of one kind of cache. It grows either by the page or by the request.
struct CachePool {
  PoolKind kind;
  int64_t layer;
  int64_t row_bytes;
  int64_t tokens_per_row = 0;  ///< 0 if it does not grow with the context
  int64_t page_bytes = 0;
  int64_t request_bytes = 0;

  [[nodiscard]] double bytes_per_token() const {
    return tokens_per_row == 0 ? 0 : static_cast<double>(row_bytes) / static_cast<double>(tokens_per_row);
  }
};

/// The pools of some of a model's layers. Sizing and allocation both read this, so they cannot disagree.
struct CacheLayout {
  CacheLayout(const ModelDescription& model, std::span<const LayerSpec> layers, const CacheFormat& format);

  CacheFormat format;
  KvDtype row_dtype;  ///< what the format's kv_dtype means for this model
  std::vector<CachePool> pools;
  int64_t page_bytes = 0;
  int64_t request_bytes = 0;
};

}  // namespace fulmen

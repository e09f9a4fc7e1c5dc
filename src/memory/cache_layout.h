#pragma once

#include <vector>

#include "family/description.h"
#include "fulmen/dtype.h"

namespace fulmen {

/// What a token costs in each pool. Sizing and allocation both read this, so they cannot disagree.
struct CacheLayout {
  struct Layer {
    int64_t kv_width;
    int64_t kv_bytes;
    int64_t key_bytes;  ///< 0 unless the layer owns an indexer
  };

  CacheLayout(const ModelDescription& model, KvDtype kv, KeyDtype keys);

  KvDtype kv_dtype;
  KeyDtype key_dtype;
  int64_t key_dim;
  std::vector<Layer> layers;
  int64_t bytes_per_token = 0;
  int64_t indexer_bytes_per_token = 0;
};

}  // namespace fulmen

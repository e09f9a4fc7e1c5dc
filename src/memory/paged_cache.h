#pragma once

#include <vector>

#include "base/memory.h"
#include "fulmen/attention.h"
#include "fulmen/key_cache.h"
#include "memory/cache_layout.h"

namespace fulmen {

/// Every layer's attention and indexer pools. One page number addresses them all.
class PagedCache {
 public:
  PagedCache(const CacheLayout& layout, int64_t pages, int64_t page_size);

  [[nodiscard]] const KvCacheView& kv(int64_t layer) const { return kv_[layer]; }
  [[nodiscard]] const KeyCacheView& keys(int64_t layer) const { return keys_[layer]; }

 private:
  Pages add_pool(int64_t pages, int64_t page_size, int64_t row_bytes);

  std::vector<Buffer> pools_;
  std::vector<KvCacheView> kv_;
  std::vector<KeyCacheView> keys_;
};

}  // namespace fulmen

#include "memory/paged_cache.h"

namespace fulmen {

PagedCache::PagedCache(const CacheLayout& layout, int64_t pages, int64_t page_size) {
  for (const CacheLayout::Layer& layer : layout.layers) {
    kv_.push_back({add_pool(pages, page_size, layer.kv_bytes), layout.kv_dtype, layer.kv_width});
    keys_.push_back({add_pool(pages, page_size, layer.key_bytes), layout.key_dtype, layout.key_dim});
  }
}

Pages PagedCache::add_pool(int64_t pages, int64_t page_size, int64_t row_bytes) {
  const int64_t stride = checked_product("a page", page_size, row_bytes);
  return {pools_.emplace_back(checked_product("the cache", pages, stride)).data(), pages, page_size, stride};
}

}  // namespace fulmen

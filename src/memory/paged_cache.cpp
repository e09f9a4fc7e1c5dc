#include "memory/paged_cache.h"

#include <utility>

namespace fulmen {
namespace {

Pages pages_of(const CachePool& pool, std::byte* data, int64_t pages, int64_t page_size) {
  const int64_t rows = ceil_div(page_size, pool.tokens_per_row);
  if (page_size % pool.tokens_per_row == 0) return {data, pages, rows, pool.page_bytes};
  return {data, pages * rows, 1, pool.row_bytes};
}

int64_t bytes_in(const CachePool& pool, CachePart part) {
  return part == CachePart::page ? pool.page_bytes : pool.request_bytes;
}

}  // namespace

PagedCache::PagedCache(Backend& backend, const ModelDescription& model, const CacheLayout& layout, int64_t first_layer,
                       int64_t pages, int64_t slots)
    : backend_(backend),
      format_(layout.format),
      layers_(model.layers.size(), {{{}, layout.row_dtype, model.kv.width(), model.kv_rope_dim},
                                    {{}, format_.key_dtype, model.indexer.dim}}) {
  for (const CachePool& pool : layout.pools) {
    const int64_t bytes =
        checked_product("the cache", pages, pool.page_bytes) + checked_product("the cache", slots, pool.request_bytes);
    std::byte* data = pools_.emplace_back(pool, backend.allocate(bytes)).second.data();
    Layer& layer = layers_[first_layer + pool.layer];
    const LayerSpec& spec = model.layers[first_layer + pool.layer];
    switch (pool.kind) {
      case PoolKind::attention: layer.kv.pages = pages_of(pool, data, pages, format_.page_size); break;
      case PoolKind::indexer: layer.keys.pages = pages_of(pool, data, pages, format_.page_size); break;
      case PoolKind::window:
        layer.window = {data, pool.request_bytes, spec.window + format_.draft_rows, pool.row_bytes};
        break;
      case PoolKind::state:
        layer.state = {data, pool.request_bytes, spec.state_rows + format_.draft_rows, pool.row_bytes};
        break;
    }
  }
}

void PagedCache::copy_slot(int64_t from, int64_t to) const {
  if (from == to) return;
  for (const Layer& layer : layers_) {
    for (const Rings& rings : {layer.window, layer.state}) {
      if (rings.rows > 0) backend_.copy(rings.at(to, 0), rings.at(from, 0), rings.slot_bytes);
    }
  }
}

int64_t PagedCache::bytes(CachePart part) const {
  int64_t total = 0;
  for (const auto& [pool, memory] : pools_) total += bytes_in(pool, part);
  return total;
}

void PagedCache::download(CachePart part, int64_t number, std::byte* host) const {
  for (const auto& [pool, memory] : pools_) {
    const int64_t size = bytes_in(pool, part);
    if (size > 0) backend_.download(std::exchange(host, host + size), memory.data() + number * size, size);
  }
  backend_.wait();
}

void PagedCache::upload(CachePart part, int64_t number, const std::byte* host) const {
  for (const auto& [pool, memory] : pools_) {
    const int64_t size = bytes_in(pool, part);
    if (size > 0) backend_.upload(memory.data() + number * size, std::exchange(host, host + size), size);
  }
  backend_.wait();
}

int64_t PagedCache::bytes(PoolKind kind) const {
  int64_t total = 0;
  for (const auto& [pool, memory] : pools_) total += pool.kind == kind ? memory.size : 0;
  return total;
}

}  // namespace fulmen

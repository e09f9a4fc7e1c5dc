#pragma once

#include <vector>

#include "backend/backend.h"
#include "fulmen/attention.h"
#include "fulmen/key_cache.h"
#include "memory/cache_layout.h"

namespace fulmen {

enum class CachePart : uint8_t { page, slot };

/// Every layer's pools. One page number addresses all that grow with the context, and one slot number all the rest.
class PagedCache {
 public:
  /// The layout is of the model's layers from `first_layer` on. The others get no memory.
  PagedCache(Backend& backend, const ModelDescription& model, const CacheLayout& layout, int64_t first_layer,
             int64_t pages, int64_t slots);

  [[nodiscard]] const CacheFormat& format() const { return format_; }
  /// Where a page's tokens are not whole rows, these views have one row to a page; see EntryInputs.
  [[nodiscard]] const KvCacheView& kv(int64_t layer) const { return layers_[layer].kv; }
  [[nodiscard]] const KeyCacheView& keys(int64_t layer) const { return layers_[layer].keys; }
  [[nodiscard]] const Rings& window(int64_t layer) const { return layers_[layer].window; }
  [[nodiscard]] const Rings& state(int64_t layer) const { return layers_[layer].state; }

  void copy_slot(int64_t from, int64_t to) const;
  [[nodiscard]] int64_t bytes(PoolKind kind) const;

  // One page or slot of all pools, as bytes on the host. Both copies have ended when they return.
  [[nodiscard]] int64_t bytes(CachePart part) const;
  void download(CachePart part, int64_t number, std::byte* host) const;
  void upload(CachePart part, int64_t number, const std::byte* host) const;

 private:
  struct Layer {
    KvCacheView kv;
    KeyCacheView keys;
    Rings window;
    Rings state;
  };

  Backend& backend_;
  CacheFormat format_;
  std::vector<std::pair<CachePool, Memory>> pools_;
  std::vector<Layer> layers_;
};

}  // namespace fulmen

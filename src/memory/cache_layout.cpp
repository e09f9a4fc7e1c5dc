#include "memory/cache_layout.h"

namespace fulmen {

CacheLayout::CacheLayout(const ModelDescription& model, KvDtype kv, KeyDtype keys)
    : kv_dtype(kv), key_dtype(keys), key_dim(model.indexer.dim) {
  for (const LayerSpec& spec : model.layers) {
    const Layer layer = {spec.kv_width, kv_row_bytes(kv, spec.kv_width),
                         spec.indexer == IndexerRole::owner ? key_bytes(keys, key_dim).total() : 0};
    layers.push_back(layer);
    bytes_per_token += layer.kv_bytes + layer.key_bytes;
    indexer_bytes_per_token += layer.key_bytes;
  }
}

}  // namespace fulmen

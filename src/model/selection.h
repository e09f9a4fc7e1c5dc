#pragma once

// What every family's indexer does alike, once it has its queries and keys.

#include "model/pass.h"

namespace fulmen {

/// Fills the index queries [count, heads * dim] and their weights [count, heads] for some of the pass's rows.
using IndexQueries = FunctionRef<void(RowRange range, const Tensor& queries, const Tensor& weights)>;

/// A call of `select` for this indexer, without its arrays.
SelectParams select_shape(const IndexerSpec& spec, KeyDtype dtype);

/// Stores the pass's index keys [slots, dim], which it may rotate in place.
void store_index_keys(const Pass& pass, int64_t layer, const IndexerSpec& spec, const CacheIndices& indices,
                      const Tensor& keys);

/// Stores the keys, and then fills pass.selected one chunk at a time, so that only that chunk's queries exist.
void select_positions(const Pass& pass, int64_t layer, const IndexerSpec& spec, const CacheIndices& indices,
                      const Tensor& keys, IndexQueries make_queries);

}  // namespace fulmen

#pragma once

// What every family's sparse attention does alike, once it has its queries and keys.

#include "family/description.h"
#include "model/pass.h"

namespace fulmen {

/// Multiplies by a Sylvester matrix, scaled to keep lengths, in blocks of the largest power of two that divides the
/// size. It changes no dot product, and spreads outliers before quantising.
void hadamard_rotate(std::span<float> x);

/// Stores the pass's index keys [rows, dim], then fills pass.selected. It may rotate queries and keys in place.
void select_positions(Pass& pass, int64_t layer, const IndexerSpec& spec, const Rows& queries, const Rows& weights,
                      const Rows& keys);

/// Attention over all visible positions of the layer's cache. The caller may then narrow it to a selection.
AttentionParams dense_attention(const Pass& pass, int64_t layer, const KvLayout& layout, const Rows& queries,
                                float scale, const Rows& out);

/// Attends to pass.selected, or to everything in a model with no indexer.
void attend_selected(Pass& pass, AttentionParams params);

}  // namespace fulmen

#include "model/selection.h"

#include <bit>
#include <cmath>

#include "fulmen/select.h"

namespace fulmen {

void hadamard_rotate(std::span<float> x) {
  const std::size_t block = std::size_t{1} << std::countr_zero(x.size());
  for (std::size_t half = 1; half < block; half *= 2) {
    for (std::size_t first = 0; first < x.size(); first += 2 * half) {
      for (std::size_t i = first; i < first + half; ++i) {
        const float difference = x[i] - x[i + half];
        x[i] += x[i + half];
        x[i + half] = difference;
      }
    }
  }
  const float scale = 1 / std::sqrt(static_cast<float>(block));
  for (float& value : x) value *= scale;
}

void select_positions(Pass& pass, int64_t layer, const IndexerSpec& spec, const Rows& queries, const Rows& weights,
                      const Rows& keys) {
  if (pass.precision.hadamard) {
    for (const Rows& vectors : {queries.heads(spec.dim), keys}) {
      pass.for_each_row(vectors, [&](int64_t row) { hadamard_rotate(vectors[row]); });
    }
  }
  store_keys(pass.cache.keys(layer), pass.batch.slots, keys.data);
  pass.observer.poll();
  const SelectParams params = {.queries = queries.data,
                               .weights = weights.data,
                               .lengths = pass.batch.lengths.data(),
                               .rows = pass.batch.rows(),
                               .heads = spec.heads,
                               .keys = pass.cache.keys(layer),
                               .table = pass.batch.table(),
                               .k = spec.topk,
                               .keep_first = spec.keep_first,
                               .keep_last = spec.keep_last,
                               .selected = pass.selected.data()};
  pass.nan_scores += select(pass.context, params).nan_scores;
}

AttentionParams dense_attention(const Pass& pass, int64_t layer, const KvLayout& layout, const Rows& queries,
                                float scale, const Rows& out) {
  return {.queries = queries.data,
          .lengths = pass.batch.lengths.data(),
          .rows = pass.batch.rows(),
          .heads = queries.width / layout.key_dim,
          .cache = pass.cache.kv(layer),
          .layout = layout,
          .table = pass.batch.table(),
          .scale = scale,
          .out = out.data};
}

void attend_selected(Pass& pass, AttentionParams params) {
  if (!pass.selected.empty()) {
    pass.observer.selected(pass.selected);
    params.selected = pass.selected.data();
    params.k = std::ssize(pass.selected) / params.rows;
  }
  pass.observer.poll();
  sparse_attention(pass.context, params);
}

}  // namespace fulmen

#include "model/selection.h"

namespace fulmen {

SelectParams select_shape(const IndexerSpec& spec, KeyDtype dtype) {
  return {.heads = spec.heads,
          .keys = {.dtype = dtype, .dim = spec.dim},
          .k = spec.topk,
          .block_size = spec.block_size,
          .keep_first = spec.keep_first,
          .keep_last = spec.keep_last};
}

void store_index_keys(const Pass& pass, int64_t layer, const IndexerSpec& spec, const CacheIndices& indices,
                      const Tensor& keys) {
  if (pass.precision.hadamard) pass.backend.run(Hadamard{keys, spec.dim});
  pass.backend.store_keys(pass.cache.keys(layer), indices.slots, keys.data, {.distinct_slots = true});
}

void select_positions(const Pass& pass, int64_t layer, const IndexerSpec& spec, const CacheIndices& indices,
                      const Tensor& keys, IndexQueries make_queries) {
  store_index_keys(pass, layer, spec, indices, keys);
  Backend& backend = pass.backend;
  SelectParams step = select_shape(spec, pass.cache.keys(layer).dtype);
  step.lengths = indices.lengths;
  step.rows = pass.rows();
  step.keys = pass.cache.keys(layer);
  step.table = indices.table;
  step.selected = pass.selected;
  step.max_scratch_bytes = pass.runtime.select_scratch;
  Workspace& workspace = pass.runtime.index_queries;
  for (const RowRange range : pass.indexer_chunks) {
    const Workspace::Scope scope(workspace);
    const Tensor queries = workspace.tensor(range.count, spec.heads * spec.dim);
    const Tensor weights = workspace.tensor(range.count, spec.heads);
    make_queries(range, queries, weights);
    if (pass.precision.hadamard) backend.run(Hadamard{queries, spec.dim});
    pass.observer.poll();
    SelectParams params = step.slice(range);
    params.queries = queries.data;
    params.weights = weights.data;
    backend.select(params, nullptr, {pass.inputs.nan_scores, true});
  }
}

}  // namespace fulmen

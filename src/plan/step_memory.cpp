#include "plan/step_memory.h"

#include <algorithm>

#include "gpu/attention_plan.h"
#include "gpu/select_plan.h"
#include "model/selection.h"
#include "ops/scratch.h"

namespace fulmen {
namespace {

constexpr int64_t kDefaultQueryBytes = int64_t{128} << 20;

ScratchBounds select_bounds(const Resolved& run) {
  const IndexerSpec& indexer = run.model.indexer;
  const SelectParams shape = select_shape(indexer, run.format.key_dtype);
  if (!run.devices.is_gpu()) return select_scratch_bounds(shape, run.threads);
  return gpu::planned_select_scratch(shape, run.step_rows,
                                     ceil_div(run.table_width * run.format.page_size, indexer.unit()));
}

/// The kernel takes what it needs for full speed, but no more than half of a given budget. Queries take the rest.
void size_indexer(const Resolved& run, std::optional<int64_t> budget, Scratch& scratch) {
  const IndexerSpec& indexer = run.model.indexer;
  const ScratchBounds kernel = select_bounds(run);
  const int64_t row_bytes = 4 * indexer.heads * (indexer.dim + 1);
  const int64_t one_row = row_bytes + 2 * Workspace::padded(1);  // with the most that aligning its two arrays adds
  int64_t query_bytes = std::max(kDefaultQueryBytes, one_row);
  scratch.select_kernel = kernel.full_speed;
  if (budget) {
    if (const int64_t least = kernel.least + one_row; *budget < least) {
      fail("indexer_scratch_bytes is ", *budget, ", but one row on one thread needs ", least,
           "; raise it (--indexer-scratch-bytes ", least, ")");
    }
    scratch.select_kernel = std::min({kernel.full_speed, std::max(*budget / 2, kernel.least), *budget - one_row});
    query_bytes = *budget - scratch.select_kernel;
  }
  scratch.indexer_rows = std::min({1 + (query_bytes - one_row) / row_bytes, run.step_rows, run.indexer_max_chunk_size});
}

/// What a stage may hand to the next, for each row.
int64_t handover_values(const ModelDescription& model) {
  const bool shares = std::ranges::count(model.layers, IndexerRole::sharer, &LayerSpec::indexer) > 0;
  return model.residual_width() + (shares ? model.indexer.selection_width() : 0);
}

void measure_workspaces(const Resolved& run, Scratch& scratch) {
  const ModelDescription& model = run.model;
  MeasuringBackend backend(run.devices.kind);
  WeightLoader weights(model, nullptr, run.places_on(backend));
  const std::unique_ptr<Model> layers = run.configured.family.load(weights, {0, std::ssize(model.layers)});
  const PagedCache cache(backend, model, CacheLayout(model, model.layers, run.format), 0, 1, 1);
  const Memory boundless = backend.allocate(kMostBytes);
  Workspace activations(boundless, false);
  Workspace host(boundless, false);
  Workspace pinned(boundless, false);
  Workspace queries(boundless, false);
  const Runtime runtime = {{backend, activations}, {backend, host}, pinned, queries, 0, cache, run.precision};
  PassObserver nobody;
  Pass pass(runtime, model, run.largest_step(), nobody);
  pass.indexer_chunks = {{0, scratch.indexer_rows}};
  layers->forward(pass);
  if (run.parallel.pipeline > 1) {
    const Temporaries scope(pass);
    pass.handover(pass.rows(), handover_values(model) - model.residual_width());
  }
  if (run.hands_on_states()) {
    static_cast<void>(pass.download(layers->states(pass)));
    if (model.is_draft) static_cast<void>(pass.download(pass.selected, pass.rows() * model.indexer.selection_width()));
  }
  layers->predict(pass, 0, std::min(kLogitRows, run.step_rows));
  scratch.activations = activations.peak();
  scratch.host_activations = host.peak();
  scratch.pinned = pinned.peak();
  scratch.index_queries = queries.peak();
}

}  // namespace

Scratch size_step_memory(const Resolved& run, std::optional<int64_t> indexer_budget) {
  const ModelDescription& model = run.model;
  const auto for_step = [&](int64_t values) { return checked_product("a step's memory", 4 * values, run.step_rows); };
  Scratch scratch;
  if (model.selecting_layers() > 0) size_indexer(run, indexer_budget, scratch);
  measure_workspaces(run, scratch);
  scratch.capture_staging = for_step(run.capture_shape.selection_values() + run.capture_shape.expert_values());
  if (run.parallel.pipeline > 1) {
    const int64_t states = run.hands_on_states() ? for_step(model.residual_width()) : 0;
    const int64_t logits = states + 4 * std::min(kLogitRows, run.step_rows) * model.vocab_size;
    scratch.message = scratch.capture_staging + std::max(for_step(handover_values(model)), logits);
  }
  if (run.devices.is_gpu()) {
    scratch.kernels = std::max(scratch.select_kernel, gpu::attention_scratch_bound(model.kv));
    if (run.devices.experts_on_host) scratch.host_kernels = matmul_scratch_bytes(run.threads);
  } else {
    scratch.kernels = std::max(
        {scratch.select_kernel, attention_scratch_bytes(model.kv, run.threads), matmul_scratch_bytes(run.threads)});
  }
  return scratch;
}

}  // namespace fulmen

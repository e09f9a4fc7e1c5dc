#include "engine/stage.h"

#include <bit>

#include "engine/batch.h"

namespace fulmen {
namespace {

/// Shorter contexts share a recording, which costs them next to nothing.
constexpr int64_t kLeastRecordedContext = 4096;

CacheLayout layout_of(const Resolved& run, LayerRange layers) {
  return {run.model, std::span(run.model.layers).first(layers.end).subspan(layers.first), run.format};
}

int64_t power_of_two_within(int64_t least, int64_t most) {
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(least))), most);
}

}  // namespace

Stage::Stage(const Setup& setup, const Resolved& run, LayerRange layers, Context context, LogSink log)
    : run_(run),
      layers_(layers),
      hardware_(run_, std::move(context)),
      backend_(hardware_.device()),
      cache_(backend_, run_.model, layout_of(run_, layers_), layers_.first, setup.capacity.blocks,
             setup.capacity.slots),
      workspace_(backend_.allocate(run_.scratch.activations), backend_.shares_host_memory()),
      host_workspace_(hardware_.host().allocate(run_.scratch.host_activations), false),
      pinned_(backend_.allocate_pinned(run_.scratch.pinned), false),
      index_queries_(backend_.allocate(run_.scratch.index_queries), backend_.shares_host_memory()),
      runtime_{{backend_, workspace_}, {hardware_.host(), host_workspace_}, pinned_,
               index_queries_,         run_.scratch.select_kernel,          cache_,
               run_.precision},
      records_(backend_.records() && !setup.settings.disable_cuda_graph),
      log_(std::move(log)) {
  staging_.reserve(backend_, run_.scratch.capture_staging);
}

void Stage::use(std::unique_ptr<Weights> weights) {
  hardware_.drain();
  recordings_.clear();
  weights_ = std::move(weights);
}

std::vector<Allocation> Stage::allocations() const {
  return {{"weights", weights_->placed_bytes()},
          {"activations", workspace_.size()},
          {"indexer queries", index_queries_.size()},
          {"kernel scratch", hardware_.device_scratch_bytes()},
          {"capture staging", staging_.device.size},
          {"attention cache", cache_.bytes(PoolKind::attention)},
          {"indexer cache", cache_.bytes(PoolKind::indexer)},
          {"window cache", cache_.bytes(PoolKind::window)},
          {"compressor state", cache_.bytes(PoolKind::state)},
          {"pinned memory", backend_.shares_host_memory() ? 0 : pinned_.size() + staging_.host.size},
          {"expert scratch", host_workspace_.size() + hardware_.host_scratch_bytes()}};
}

ChoiceRecorder Stage::recorder(const ScheduledBatch& work, const std::function<void()>& poll) {
  backend_.wait();  // an abandoned pass may still be reading the pinned memory
  return {run_, backend_, staging_, work, layers_.first, poll};
}

/// Steps that only decode or verify drafts share a recording for each power of two of rows and of context.
StepShape Stage::padded(const StepShape& shape) const {
  const int64_t rows = power_of_two_within(shape.rows, run_.max_running);
  const int64_t pages = std::max(shape.table_width, kLeastRecordedContext / run_.format.page_size);
  return {rows, rows, power_of_two_within(pages, run_.table_width),
          shape.longest == 1 ? 1 : std::min(1 + run_.speculation.tokens, rows), rows};
}

/// A graph that cannot be made costs only speed, so the steps then go on without any.
void Stage::replay(Pass& pass, ChoiceRecorder& recorder, int64_t chunk_rows, const void* signature) {
  for (int64_t row = 0; chunk_rows > 0 && row < pass.rows(); row += chunk_rows) {
    pass.indexer_chunks.push_back({row, std::min(chunk_rows, pass.rows() - row)});
  }
  recorder.poll();
  recorder.stop_polling();
  const Recordings::Step* step = nullptr;
  try {
    step = &recordings_.find_or_add({pass.inputs.shape, chunk_rows, signature},
                                    [&] { return backend_.record([&] { model().forward(pass); }); });
  } catch (const GpuError& error) {
    records_ = false;
    recordings_.clear();
    if (log_)
      log_(LogLevel::warning, concat("decode steps will run without CUDA graphs, which is slower: ", error.what()));
    recorder.rewind();
    return model().forward(pass);
  }
  (*step)();
  ++replayed_steps_;
}

void Stage::run(ScheduledBatch& work, ChoiceRecorder& recorder, Handover handover, Result then) {
  const StepShape shape = StepShape::of(work.batch);
  const int64_t chunk_rows = run_.indexer_pass_rows(work.indexer_chunk_size);
  const std::optional<const void*> signature = recorder.signature();
  const bool replays = records_ && shape.longest <= 1 + run_.speculation.tokens && shape.rows <= run_.max_running &&
                       shape.state_copies <= shape.rows && signature;
  const Temporaries scope(runtime_);
  Pass pass(runtime_, run_.model, replays ? padded(shape) : shape, recorder);
  check_weights();
  pass.host_inputs.fill(work.batch);
  recorder.begin(pass);
  backend_.upload(pass.inputs.block, pass.host_inputs.block, pass.inputs.bytes);
  backend_.upload(pass.residual.data, handover.residual.data(), std::ssize(std::as_bytes(handover.residual)));
  backend_.upload(pass.selected, handover.selected.data(), std::ssize(std::as_bytes(handover.selected)));
  if (replays) {
    replay(pass, recorder, std::min(chunk_rows, pass.rows()), signature.value_or(nullptr));
  } else {
    pass.indexer_chunks = indexer_passes(work, chunk_rows);
    pass.longest_context = work.batch.longest_context();
    model().forward(pass);
  }
  recorder.end(pass);
  backend_.download(pass.host_inputs.nan_scores, pass.inputs.nan_scores, sizeof(int64_t));
  backend_.wait();
  check_weights();
  work.nan_scores += *pass.host_inputs.nan_scores;
  then(pass);
}

std::span<const float> Stage::states(const ScheduledBatch& work, const Pass& pass) const {
  if (!run_.hands_on_states()) return {};
  const Tensor states = pass.download(model().states(pass).slice(0, work.batch.rows()));
  backend_.wait();
  return {states.data, static_cast<std::size_t>(states.rows * states.width)};
}

void Stage::predict(const ScheduledBatch& work, const Pass& pass, LogitSink take) {
  for (int64_t group = 0; group < logit_groups(work); ++group) {
    const Temporaries scope(pass);
    const int64_t first = group * kLogitRows;
    const std::span<float> logits =
        model().predict(pass, first, std::min(kLogitRows, std::ssize(work.batch.logit_rows) - first));
    check_weights();
    take(logits);
  }
}

}  // namespace fulmen

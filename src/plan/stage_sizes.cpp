#include "plan/stage_sizes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "plan/draft_run.h"
#include "plan/parallel.h"

namespace fulmen {
namespace {

PoolPlan name_pool(const CachePool& pool, const Resolved& run) {
  const std::string kv_dtype = run.kv_cache_dtype();
  switch (pool.kind) {
    case PoolKind::attention: return {"attention", kv_dtype};
    case PoolKind::indexer: return {"indexer", run.indexer_kv_dtype()};
    case PoolKind::window: return {"window", kv_dtype};
    case PoolKind::state: break;
  }
  return {"compressor state", "fp32"};
}

/// Half a byte for each latent value and a scale for 16 of them, and a byte for each RoPE value.
void shrink_to_fp4(const Resolved& run, CachePool& pool) {
  const int64_t latent = run.model.kv.width() - run.model.kv_rope_dim;
  pool.row_bytes = ceil_div(latent, 2) + ceil_div(latent, 16) + run.model.kv_rope_dim;
  pool.page_bytes = pool.row_bytes * run.format.page_size;
}

CacheSizes cache_sizes(std::span<const LayerSpec> layers, const Resolved& run) {
  CacheSizes sizes;
  std::vector<CachePool> pools = CacheLayout(run.model, layers, run.format).pools;
  for (CachePool& pool : pools) {
    if (pool.kind == PoolKind::attention && run.target.has_fp4_rows()) shrink_to_fp4(run, pool);
    sizes.bytes_per_block += pool.page_bytes;
    sizes.bytes_per_request += pool.request_bytes;
  }
  const auto key = [](const CachePool& pool) { return std::tuple(pool.kind, pool.tokens_per_row, pool.row_bytes); };
  std::ranges::stable_sort(pools, {}, key);
  for (std::size_t i = 0; i < pools.size(); ++i) {
    const CachePool& pool = pools[i];
    if (i == 0 || key(pool) != key(pools[i - 1])) sizes.pools.push_back(name_pool(pool, run));
    PoolPlan& sum = sizes.pools.back();
    ++sum.layers;
    sum.row_bytes = pool.row_bytes;
    sum.tokens_per_row = pool.tokens_per_row;
    sum.bytes_per_token += pool.bytes_per_token();
    sum.bytes_per_block += pool.page_bytes;
    sum.bytes_per_request += pool.request_bytes;
    sizes.bytes_per_token += pool.bytes_per_token();
    if (pool.kind != PoolKind::indexer) continue;
    sizes.indexer_bytes_per_token += pool.bytes_per_token();
    ++sizes.indexer_layers;
  }
  return sizes;
}

int64_t count_drafts(const ModelDescription& model, const Deployment& deployment) {
  if (!deployment.mtp && deployment.mtp_layers.value_or(0) == 0) return 0;
  if (!model.draft) fail(model.model_type, " has no draft (MTP) layers; leave out mtp and mtp_layers");
  if (!deployment.mtp_layers && model.draft_layers == 0) {
    fail("mtp is set, but the config's num_nextn_predict_layers is 0 or missing; give a number as mtp_layers");
  }
  return check_range("mtp_layers", deployment.mtp_layers.value_or(model.draft_layers), 1, kMaxLayers);
}

/// Loads the layers onto no device, from the checkpoint's headers or else from the config.
StageWeights measure_weights(const Resolved& run, LayerRange layers, Checkpoint* checkpoint = nullptr,
                             const Tables& lent = {}) {
  MeasuringBackend backend(run.devices.kind);
  WeightLoader loader(run.model, checkpoint, run.places_on(backend), lent);
  run.configured.family.load(loader, layers);
  WeightSizes sizes = loader.sizes();
  const int64_t own = sizes.total_bytes();
  for (int64_t i = std::ssize(run.model.layers); i < layers.end; ++i) run.model.add_draft_weights(sizes);
  return {sizes, loader.placed_bytes() + sizes.total_bytes() - own, loader.copied_bytes()};
}

/// A plan needs no weights, so any that are absent or damaged are left for the loader to report.
std::optional<StageWeights> stored_weights(const Resolved& run, const Deployment& deployment, LayerRange layers,
                                           const Tables& lent = {}) {
  const ConfiguredModel& configured = run.configured;
  if (!run.target.is_ours() || deployment.weights_bytes || configured.folder.empty()) return std::nullopt;
  const auto [known, is_new] = configured.stage_weights.try_emplace(layers.first);
  if (!is_new) return known->second;
  try {
    Checkpoint checkpoint(configured.folder, read_packing(configured.config, configured.folder),
                          run.model.names.renamings);
    return known->second = measure_weights(run, layers, &checkpoint, lent);
  } catch (const Error&) {
    if (run.model.storage.is_gguf) throw;  // whose config tells no sizes
    return std::nullopt;
  }
}

/// The size of the model's own weights, and what tells it; nothing does if the name is empty.
std::pair<std::string_view, int64_t> total_weights(const Resolved& run, const Deployment& deployment, int64_t derived) {
  if (deployment.weights_bytes)
    return {"weights_bytes", check_range("weights_bytes", *deployment.weights_bytes, 0, kMostBytes)};
  const ConfiguredModel& configured = run.configured;
  const bool is_known = run.model.storage.unknown.empty();
  // The files of a model that the user has reshaped say nothing about it, and our own engine is about to read them.
  if (!configured.folder.empty() && !run.model.cut_short && !run.quantization && !(is_known && run.target.is_ours())) {
    if (!configured.stored_weights) configured.stored_weights = read_stored_weights(configured.folder, run.model);
    const auto [by_headers, by_index] = *configured.stored_weights;
    if (by_headers > 0) return {"headers", by_headers};
    // An index also counts draft layers and vision towers, so it only overrules a config that promises more.
    if (by_index > 0 && (!is_known || by_index < derived)) return {"index", by_index};
  }
  return {is_known ? "config" : "", derived};
}

void add_draft_caches(const DraftRun& draft, CacheSizes& to) {
  CacheSizes own = cache_sizes(draft.run.model.layers, draft.run);
  for (PoolPlan& pool : own.pools) {
    pool.name = "draft " + pool.name;
    to.pools.push_back(std::move(pool));
  }
  to.bytes_per_token += own.bytes_per_token;
  to.indexer_bytes_per_token += own.indexer_bytes_per_token;
  to.bytes_per_block += own.bytes_per_block;
  to.bytes_per_request += own.bytes_per_request;
  to.indexer_layers += own.indexer_layers;
}

void add_draft_weights(const DraftRun& draft, StagePlan& stage) {
  const Resolved& run = draft.run;
  const std::optional<StageWeights> stored = stored_weights(run, {}, draft.layers(), draft.lent);
  const StageWeights weights = stored ? *stored : measure_weights(run, draft.layers(), nullptr, draft.lent);
  const bool on_gpu = run.devices.is_gpu();
  stage.memory.push_back({"draft weights", on_gpu ? weights.on_gpu : weights.sizes.total_bytes(), stored && on_gpu});
  if (run.devices.experts_on_host)
    stage.host_memory.push_back({"draft expert weights", weights.sizes.bytes(Split::experts), false});
}

/// The old weights serve until the new ones are ready, and the host keeps all as they are stored.
void add_room_for_updates(const Resolved& run, const WeightSizes& sizes, StagePlan& stage) {
  const int64_t in_use = stage.bytes_of("weights");
  const int64_t stored = run.quantization ? 2 * sizes.parameters() : sizes.total_bytes();
  const int64_t on_host = run.devices.is_gpu() ? stage.bytes_of("expert weights") : in_use;
  const int64_t copies = 2 * (stored + stage.copied_weight_bytes) - on_host;
  if (run.devices.is_gpu()) stage.host_memory.push_back({"stored weights", copies, false});
  stage.memory.push_back({"weight updates", run.devices.is_gpu() ? in_use : copies, false});
  stage.copied_weight_bytes = on_host;
}

int64_t total_of(const std::vector<MemoryItem>& items) {
  return std::accumulate(items.begin(), items.end(), int64_t{0},
                         [](int64_t sum, const MemoryItem& item) { return sum + item.bytes; });
}

}  // namespace

int64_t StagePlan::total_bytes() const { return total_of(memory); }
int64_t StagePlan::host_total_bytes() const { return total_of(host_memory); }

int64_t StagePlan::bytes_of(std::string_view name) const {
  for (const auto* items : {&memory, &host_memory}) {
    if (const auto item = std::ranges::find(*items, name, &MemoryItem::name); item != items->end()) return item->bytes;
  }
  return 0;
}

int64_t request_bytes(const CacheSizes& cache, int64_t blocks) {
  return cache.bytes_per_request + checked_product("a request", blocks, cache.bytes_per_block);
}

int64_t slot_bytes(const CacheSizes& cache, int64_t slots) {
  int64_t bytes = checked_product("the cache", slots, cache.bytes_per_request);
  for (const PoolPlan& pool : cache.pools) bytes += pool.spare_bytes;
  return bytes;
}

void size_stages(const Resolved& run, const Deployment& deployment, MemoryPlan& plan) {
  const ModelDescription& model = run.model;
  const int64_t drafts = run.speculation.method == DraftMethod::mtp ? 0 : count_drafts(model, deployment);
  std::vector<LayerSpec> layers = model.layers;
  layers.insert(layers.end(), drafts, model.draft.value_or(LayerSpec{}));
  plan.cache = cache_sizes(layers, run);
  if (run.draft) add_draft_caches(*run.draft, plan.cache);

  const WeightSizes whole = measure_weights(run, {0, std::ssize(model.layers)}).sizes;
  plan.parameters = whole.parameters();
  const int64_t derived = whole.total_bytes();
  const auto [source, total] = total_weights(run, deployment, derived);
  plan.weights_source = source;
  const double scale = static_cast<double>(total) / static_cast<double>(derived);

  int64_t first = 0;
  for (const int64_t count :
       split_layers(std::ssize(model.layers), run.parallel.pipeline, run.target.rules().extra_layers)) {
    StagePlan stage = {first, count, first + count == std::ssize(model.layers) ? drafts : 0};
    const std::span own = std::span(layers).subspan(first, count + stage.draft_layers);
    stage.cache = cache_sizes(own, run);
    if (run.draft && first == 0) add_draft_caches(*run.draft, stage.cache);
    const LayerRange range = {first, first + std::ssize(own)};
    const std::optional<StageWeights> stored = stored_weights(run, deployment, range);
    if (stored) plan.weights_source = "headers";
    if (!plan.weights_source.empty()) {
      const auto [sizes, on_gpu, copied] = stored ? *stored : measure_weights(run, range);
      const auto scaled = [&](int64_t bytes) {
        return std::llround((stored ? 1 : scale) * static_cast<double>(bytes));
      };
      const int64_t bytes = run.devices.is_gpu() ? on_gpu : rank_bytes(sizes, model, run.parallel, run.target.rules());
      stage.copied_weight_bytes = copied;
      stage.memory.push_back({"weights", scaled(bytes), stored && run.devices.is_gpu()});
      if (run.devices.experts_on_host && sizes.bytes(Split::experts) > 0) {
        stage.host_memory.push_back({"expert weights", scaled(sizes.bytes(Split::experts)), false});
      }
      if (run.draft && first == 0) add_draft_weights(*run.draft, stage);
      if (run.updates_weights) add_room_for_updates(run, sizes, stage);
    }
    plan.stages.push_back(std::move(stage));
    first += count;
  }
}

}  // namespace fulmen

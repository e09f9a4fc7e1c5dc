#include "plan/resolved.h"

#include <algorithm>

#include "base/host.h"
#include "base/names.h"
#include "checkpoint/gguf.h"
#include "family/gguf_config.h"
#include "kernels/table.h"
#include "model/quantise_weights.h"
#include "plan/draft_run.h"
#include "plan/parallel.h"
#include "plan/step_memory.h"

namespace fulmen {
namespace {

constexpr int64_t kMaxPageSize = 65536;
constexpr int64_t kUsefulStepRows = 65536;
constexpr int64_t kMaxRunning = 65536;
constexpr int64_t kGpuChunkRows = 2048;

enum class Activations : uint8_t { automatic, fp32, bf16 };

Activations parse_activations(std::string_view text) {
  constexpr Names<Activations, 6> kNames = {{{{"auto", Activations::automatic},
                                              {"fp32", Activations::fp32},
                                              {"bf16", Activations::bf16},
                                              {"float32", Activations::fp32},
                                              {"float", Activations::fp32},
                                              {"bfloat16", Activations::bf16}}}};
  return kNames.parse("dtype", text);
}

bool has_fast_bf16() { return cpu_features().bf16_dot_is_fast && choose_kernels("").model->matmul_bf16 != nullptr; }

bool has_bf16_activations(const EngineSettings& settings, const Devices& devices) {
  const Activations asked = parse_activations(settings.dtype);
  return asked == Activations::bf16 || (asked == Activations::automatic && (devices.is_gpu() || has_fast_bf16()));
}

std::optional<Json> read_overrides(const EngineSettings& settings) {
  if (settings.json_model_override_args.empty()) return std::nullopt;
  return Json::parse(settings.json_model_override_args, "json_model_override_args");
}

IndexerOverrides indexer_overrides(const EngineSettings& settings) {
  return {settings.index_topk, settings.index_keep_first, settings.index_window,
          settings.indexer.empty() ? nullptr : std::make_shared<TrainedIndexer>(settings.indexer)};
}

std::filesystem::path config_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ? path / "config.json" : path;
}

Json read_config(const std::filesystem::path& path, const EngineSettings& settings) {
  const std::optional<Json> overrides = read_overrides(settings);
  const Json config = is_gguf(path) ? read_gguf_config(path) : Json::read(config_file(path));
  return overrides ? config.patched(*overrides) : config;
}

/// A plan needs no weights, so any that are absent or damaged are left for the loader to report.
bool stores_both_tables(const std::filesystem::path& folder, const TensorNames& names) {
  try {
    const Shards shards(folder, names.renamings);
    return shards.find(names.embedding + ".weight") != nullptr && shards.find(names.head + ".weight") != nullptr;
  } catch (const Error&) {
    return false;
  }
}

/// rope_scaling hides all of rope_parameters. Whoever adds it to a config does not mean to reset the base.
void require_theta_kept(const Json& config) {
  const Json hidden = config["rope_parameters"]["rope_theta"];
  const Json theta = rope_parameters(config)["rope_theta"].or_else(config["rope_theta"]);
  if (hidden.present() && !theta.present()) {
    hidden.refuse("rope_scaling would hide it, so give rope_theta too, or override rope_parameters instead");
  }
}

std::optional<KvDtype> read_kv_dtype(const EngineSettings& settings, const Target& target) {
  if (target.has_fp4_rows()) return KvDtype::fp8_ds_mla;
  if (lower_case(settings.kv_cache_dtype) == kFp4Rows) {
    fail("kv_cache_dtype ", kFp4Rows, " is only for plans of V3.2 or GLM with the engine vllm; use fp8_ds_mla or fp8");
  }
  if (lower_case(settings.kv_cache_dtype) == "auto") {
    return parse_activations(settings.dtype) == Activations::fp32 ? std::optional(KvDtype::fp32) : std::nullopt;
  }
  try {
    const KvDtype dtype = parse_kv_dtype(settings.kv_cache_dtype);
    return dtype == KvDtype::fp8_ds_v4 ? KvDtype::fp8_ds_mla : dtype;  // one setting; the model decides the layout
  } catch (const Error& error) {
    fail("kv_cache_dtype: ", error.what(), ", auto");
  }
}

KeyDtype resolve_key_dtype(const Resolved& run, const AttentionConfig& config) {
  const KeyDtype dtype = parse_key_dtype(config.resolve_indexer_kv_dtype(name_of(run.target.default_key_dtype())));
  return dtype == KeyDtype::fp8 ? run.model.indexer.fp8_dtype : dtype;
}

std::optional<WeightType> resolve_quantization(const EngineSettings& settings, const Target& target) {
  const std::optional<WeightType> type = parse_quantization(settings.quantization);
  if (type && !target.is_ours()) fail("quantization is only for the engine fulmen; plan a quantised release instead");
  return type;
}

/// SGLang's limits on a step and on requests are for all the replicas in a tensor-parallel group together.
int64_t replicas_share(const Resolved& run, int64_t limit) {
  if (!run.target.is(EngineKind::sglang)) return limit;
  return std::max<int64_t>(limit / (run.parallel.tensor / run.parallel.attention_tensor), 1);
}

int64_t resolve_chunk_rows(const Resolved& run, const EngineSettings& settings) {
  int64_t rows =
      settings.chunked_prefill_size.value_or(run.devices.is_gpu() ? kGpuChunkRows : run.target.default_chunk_rows());
  if (rows == -1) rows = run.context_length;
  check_range("chunked_prefill_size (-1 turns chunking off)", rows, 1, kMaxIndex);
  // A step's memory is planned in full, so a size that only means "no limit" must not cost more than a context.
  const int64_t pool = std::max<int64_t>(settings.max_total_tokens.value_or(kMaxIndex), 1);
  return std::min({replicas_share(run, rows), pool, std::max(run.context_length, kUsefulStepRows)});
}

TraceShape shape_of_choices(const ModelDescription& model, bool selections, bool experts) {
  TraceShape shape;
  if (selections && model.selecting_layers() > 0) {
    const IndexerSpec& indexer = model.indexer;
    shape = {model.selecting_layers(), indexer.groups(), indexer.topk};
    shape.unit_size = indexer.unit();
    if (shape.unit_size > 1) shape.unit = indexer.block_size > 0 ? TraceUnit::block : TraceUnit::entry;
  }
  if (experts && model.expert_layers() > 0) {
    shape.expert_layers = std::ssize(model.layers);  // SGLang counts the dense ones too
    shape.experts_per_token = model.experts.per_token;
    shape.expert_count = model.experts.count;
  }
  return shape;
}

}  // namespace

std::string set_to(std::string name, int64_t value) {
  const std::string text = concat(name, " to ", value);
  std::ranges::replace(name, '_', '-');
  return concat(text, " (--", name, " ", value, ")");
}

ConfiguredModel::ConfiguredModel(const std::filesystem::path& path, const EngineSettings& settings)
    : config(read_config(path, settings)),
      family(find_family(config)),
      description(family.describe(config, indexer_overrides(settings))) {
  if (!settings.indexer.empty() && !description->trained_indexer)
    fail("indexer is for Llama and Qwen, and ", description->model_type, " has its own; leave it out");
  if (const std::optional<Json> overrides = read_overrides(settings)) {
    config.require_used(*overrides);
    if ((*overrides)["rope_scaling"].present()) require_theta_kept(config);
    description->cut_short = (*overrides)["text_config"].or_else(*overrides)["num_hidden_layers"].present();
  }
  if (const std::filesystem::path file = config_file(path); is_gguf(file)) {
    folder = file;
  } else if (file.filename() == "config.json") {
    folder = file.has_parent_path() ? file.parent_path() : ".";
  }
  if (std::error_code ignored; !folder.empty() && std::filesystem::exists(folder / kModelOptFile, ignored))
    description->storage.read_modelopt_file(Json::read(folder / kModelOptFile));
  if (description->tied_head && !folder.empty())
    description->tied_head = !stores_both_tables(folder, description->names);
}

ConfiguredModel::ConfiguredModel(const ConfiguredModel& trunk, const EngineSettings& settings)
    : config(trunk.config),
      family(trunk.family),
      description(family.describe(config, indexer_overrides(settings))),
      folder(trunk.folder) {
  description->storage = trunk.description->storage;
  description->tied_head = trunk.description->tied_head;
  description->keep_only_draft();
}

Resolved::Resolved(const ConfiguredModel& configured, const PlanSettings& settings, int64_t draft_rows)
    : configured(configured),
      model(*configured.description),
      target(settings, model),
      devices(resolve_devices(settings.engine, model, target)),
      parallel(resolve_parallel(settings, model, target.rules())),
      speculation(target.is_ours() ? Speculation(settings.engine.speculative_config) : Speculation()),
      asked_kv_dtype(read_kv_dtype(settings.engine, target)),
      format{target.stored_kv_dtype(asked_kv_dtype), resolve_key_dtype(*this, settings.engine.attention_config),
             check_range("page_size", settings.engine.page_size.value_or(target.default_page_size()), 1, kMaxPageSize),
             parallel.attention_tensor, draft_rows + speculation.tokens},
      precision{has_bf16_activations(settings.engine, devices),
                settings.engine.indexer_hadamard.value_or(model.indexer.rotates_when_quantised &&
                                                          key_bytes(format.key_dtype, 32).scales > 0),
                parse_activations(settings.engine.dtype) != Activations::fp32},
      quantization(resolve_quantization(settings.engine, target)),
      threads(make_thread_pool(
                  static_cast<int>(check_range("threads (0 takes all cores)", settings.engine.threads, 0, kMaxThreads)))
                  ->threads()),
      context_length(check_range("context_length (at most the model's max_position_embeddings)",
                                 settings.engine.context_length.value_or(model.max_context), 1,
                                 model.longest_context())),
      table_width(ceil_div(std::clamp<int64_t>(settings.engine.max_total_tokens.value_or(kMaxIndex), 1, context_length),
                           format.page_size)),
      max_running(replicas_share(
          *this,
          check_range("max_running_requests",
                      settings.engine.max_running_requests.value_or(target.default_max_running()), 1, kMaxRunning))),
      chunk_rows(resolve_chunk_rows(*this, settings.engine)),
      step_rows(std::max(chunk_rows, max_running + speculation.tokens)),
      indexer_max_chunk_size(
          check_range("indexer_max_chunk_size", settings.engine.indexer_max_chunk_size, 1, kMaxIndex)),
      updates_weights(settings.engine.enable_weight_updates && target.is_ours()),
      captures_selections(settings.engine.enable_return_indexer_topk && model.selecting_layers() > 0),
      captures_experts(settings.engine.enable_return_routed_experts && model.expert_layers() > 0),
      trace_shape(shape_of_choices(model, true, true)),
      capture_shape(shape_of_choices(model, captures_selections, captures_selections || captures_experts)),
      scratch(size_step_memory(*this, settings.engine.indexer_scratch_bytes)) {
  if (speculation.runs_a_model()) draft = std::make_shared<DraftRun>(*this, settings.engine);
}

StepShape Resolved::largest_step() const {
  return {step_rows, max_running, table_width, step_rows, step_rows / format.page_size + max_running};
}

int64_t Resolved::capture_bytes(int64_t first, int64_t end) const {
  constexpr int64_t kSteps = 32;
  const TraceShape& shape = captures_selections || captures_experts ? capture_shape : trace_shape;
  const int64_t raw_row = 4 * (shape.selection_values() + shape.expert_values());
  if (end <= first || raw_row == 0) return 0;
  const int64_t sharers =
      shape.layers == 0 ? 0 : std::ranges::count(model.layers, IndexerRole::sharer, &LayerSpec::indexer);
  // The encoder's last row and its scratch, and a block for each page.
  int64_t bytes = raw_row + 100 * shape.k + (ceil_div(end - first, format.page_size) + 1) * kTraceBlockOverhead;
  const int64_t step = ceil_div(end - first, kSteps);
  for (int64_t row = first; row < end; row += step) {
    const int64_t rows = std::min(step, end - row);
    bytes += checked_product("the capture", rows, max_row_bytes(shape, row + rows - 1, sharers));
  }
  return bytes;
}

std::string Resolved::kv_cache_dtype() const {
  return std::string(target.has_fp4_rows() ? kFp4Rows : name_of(format.kv_dtype));
}

std::string Resolved::indexer_kv_dtype() const {
  if (model.selecting_layers() == 0) return {};
  return std::string(name_of(format.key_dtype == model.indexer.fp8_dtype ? KeyDtype::fp8 : format.key_dtype));
}

}  // namespace fulmen

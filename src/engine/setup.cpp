#include "engine/setup.h"

#include <cmath>

#include "base/host.h"
#include "base/quantities.h"
#include "checkpoint/gguf.h"
#include "fulmen/gpu.h"
#include "kernels/cuda/driver.h"
#include "kernels/table.h"
#include "plan/planner.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSavedPrefixBytes = int64_t{16} << 30;

EngineSettings checked(EngineSettings settings) {
  if (settings.prefix_cache_dir.empty()) {
    if (settings.prefix_cache_dir_bytes)
      fail("prefix_cache_dir_bytes has no effect without prefix_cache_dir; set that too");
    return settings;
  }
  if (settings.disable_radix_cache) fail("prefix_cache_dir needs the prefix cache; leave out disable_radix_cache");
  if (settings.pipeline_parallel_size > 1)
    fail("prefix_cache_dir works only in one process; leave it out of a pipeline");
  return settings;
}

Capacity require_fit(const MemoryPlan& plan) {
  if (!plan.problems.empty()) fail(plan.problems.front());
  return plan.capacity.value_or(Capacity{});
}

std::vector<int64_t> all_eos_tokens(const fs::path& folder, const ModelDescription& model) {
  std::vector<int64_t> tokens = model.eos_tokens;
  std::error_code ignored;
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path, ignored))
    read_eos_tokens(Json::read(path), tokens);
  return tokens;
}

EngineInfo describe(const Resolved& run, const MemoryPlan& plan, const Capacity& capacity, std::vector<int64_t> eos) {
  const ModelDescription& model = run.model;
  EngineInfo info = {.model_type = model.model_type,
                     .isa = std::string(choose_kernels("").isa),
                     .dtype = run.precision.bf16_activations ? "bf16" : "fp32",
                     .kv_cache_dtype = plan.kv_cache_dtype,
                     .indexer_kv_dtype = plan.indexer_kv_dtype,
                     .threads = run.threads,
                     .layers = std::ssize(model.layers),
                     .vocab_size = model.vocab_size,
                     .context_length = run.context_length,
                     .max_total_tokens = capacity.tokens,
                     .bytes_per_token = std::llround(plan.cache.bytes_per_token),
                     .indexer_bytes_per_token = std::llround(plan.cache.indexer_bytes_per_token),
                     .selecting_layers = model.selecting_layers(),
                     .index_heads = model.indexer.heads,
                     .index_dim = model.indexer.dim,
                     .index_groups = model.indexer.groups(),
                     .index_unit = std::string(name_of(run.trace_shape.unit)),
                     .index_unit_size = model.indexer.unit(),
                     .index_topk = model.indexer.topk,
                     .index_keep_first = model.indexer.keep_first,
                     .index_window = model.indexer.keep_last,
                     .expert_layers = model.expert_layers(),
                     .experts_per_token = model.experts.per_token,
                     .captures_indexer_topk = run.captures_selections,
                     .captures_routed_experts = run.captures_experts,
                     .max_reply_bytes = usable_memory() / 4};
  const std::string attention = info.selecting_layers == 0 ? "dense attention"
                                                           : concat("top-", info.index_topk, " attention, ",
                                                                    info.indexer_kv_dtype, " indexer cache");
  info.eos_token_ids = std::move(eos);
  info.device = run.devices.name();
  if (!plan.experts_device.empty()) info.experts_device = run.devices.experts_on_host ? "cpu" : info.device;
  std::string kernels = concat(info.isa, " kernels on ", info.threads, info.threads > 1 ? " threads" : " thread");
  if (run.devices.is_gpu()) {
    kernels = concat(info.device, ", ", Gpu(run.devices.gpu).name(),
                     run.devices.experts_on_host ? "; experts with " + kernels : "");
  }
  info.summary = concat(info.model_type, ": ", attention, ", ", info.kv_cache_dtype, " attention cache, ", info.dtype,
                        " activations; ", kernels);
  return info;
}

EngineSettings with_resolved(EngineSettings settings, const Setup& setup) {
  const EngineInfo& info = setup.info;
  settings.device = info.device;
  if (!info.experts_device.empty()) settings.experts_device = setup.plan.experts_device;
  settings.dtype = info.dtype;
  settings.kv_cache_dtype = info.kv_cache_dtype;
  settings.page_size = setup.run.format.page_size;
  settings.chunked_prefill_size = setup.run.chunk_rows;
  settings.max_running_requests = setup.run.max_running;
  settings.threads = info.threads;
  settings.context_length = info.context_length;
  settings.max_total_tokens = info.max_total_tokens;
  if (setup.plan.capture.enabled) settings.capture_memory_bytes = setup.plan.capture.host_bytes;
  settings.reply_memory_bytes = setup.plan.stages[0].bytes_of("replies");
  settings.speculative_config = setup.run.speculation.spelled_out(settings.speculative_config);
  if (!settings.prefix_cache_dir.empty())
    settings.prefix_cache_dir_bytes = settings.prefix_cache_dir_bytes.value_or(kSavedPrefixBytes);
  if (info.selecting_layers == 0) return settings;
  settings.attention_config.indexer_kv_dtype = info.indexer_kv_dtype;
  settings.index_topk = info.index_topk;
  settings.index_keep_first = info.index_keep_first;
  settings.index_window = info.index_window;
  settings.indexer_hadamard = setup.run.precision.hadamard;
  return settings;
}

std::string describe_for_traces(const Setup& setup, const std::string& model_name) {
  const EngineInfo& info = setup.info;
  std::string text;
  const auto add = [&](std::string_view name, const auto& value) {
    text += concat(text.empty() ? "" : ", ", '"', name, "\": ", std::boolalpha, value);
  };
  add("model", quote_json(model_name));
  add("model_type", quote_json(info.model_type));
  add("isa", quote_json(setup.run.devices.is_gpu() ? "cuda" : info.isa));
  add("dtype", quote_json(info.dtype));
  add("kv_cache_dtype", quote_json(info.kv_cache_dtype));
  add("indexer_kv_dtype", quote_json(info.indexer_kv_dtype));
  add("indexer_hadamard", setup.run.precision.hadamard);
  add("index_topk", info.index_topk);
  add("index_keep_first", info.index_keep_first);
  add("index_window", info.index_window);
  if (const auto& trained = setup.run.model.trained_indexer) add("indexer", quote_json(trained->checksum));
  if (setup.run.quantization) add("quantization", quote_json(lower_case(setup.settings.quantization)));
  if (const std::string& overrides = setup.settings.json_model_override_args; !overrides.empty()) {
    add("json_model_override_args", quote_json(overrides));
  }
  return text;
}

}  // namespace

Setup::Setup(const fs::path& folder, const EngineSettings& asked, const std::string& model_name)
    : given(checked(asked)),
      configured(is_gguf(folder) ? folder : folder / "config.json", given),
      packing(read_packing(configured.config, folder)),
      run(configured, {given}),
      plan(make_plan(run, {given}, CheckHost::always)),
      capacity(require_fit(plan)),
      info(describe(run, plan, capacity, all_eos_tokens(folder, run.model))),
      settings(with_resolved(given, *this)),
      trace_settings(describe_for_traces(*this, model_name.empty() ? folder.string() : model_name)) {}

void Setup::limit_caches(const Capacity& most) {
  plan = make_plan(run, {given}, CheckHost::always, most);
  capacity = require_fit(plan);
  info = describe(run, plan, capacity, info.eos_token_ids);
  settings = with_resolved(given, *this);
}

void Setup::write_log(const LogSink& log, int rank) const {
  if (plan.stages.size() > 1) {
    const StagePlan& stage = plan.stages[rank];
    log(LogLevel::info,
        concat("rank ", rank, " of ", plan.stages.size(), ": layers ", stage.first_layer, " to ",
               stage.first_layer + stage.layers - 1, " on ",
               run.devices.is_gpu() ? info.device : concat(info.threads, info.threads > 1 ? " threads" : " thread"),
               ", at most ", bytes_text(stage.total_bytes())));
    if (rank > 0) return;
  }
  if (const std::string text = settings.attention_config.deprecation(); !text.empty()) log(LogLevel::warning, text);
  log(LogLevel::info, info.summary);
  if (run.model.derives_indexer) log(LogLevel::warning, std::string(kDerivedIsSlow));
  const bool on_gpu = run.devices.is_gpu();
  if (const std::string gpu = on_gpu ? "" : cuda::find_usable_gpu(); !gpu.empty()) {
    log(LogLevel::info,
        concat(gpu, " is left idle; use it with device cuda (--device cuda)",
               run.model.expert_layers() > 0 ? ", and experts_device cpu if the experts do not fit" : ""));
  }
  log(LogLevel::info,
      concat("caches for ", count_text(capacity.tokens), " tokens at ", count_text(info.bytes_per_token),
             " bytes each; at most ", bytes_text(plan.stages[0].total_bytes()),
             on_gpu ? concat(" on the GPU and ", bytes_text(plan.stages[0].host_total_bytes()), " on the host") : "",
             plan.stages.size() > 1 ? " on this rank"
             : on_gpu               ? ""
                                    : " in all"));
  for (const std::string& warning : plan.warnings) log(LogLevel::warning, warning);
}

EngineInfo check_model_config(const fs::path& folder, const EngineSettings& settings) {
  return Setup(folder, settings, {}).info;
}

}  // namespace fulmen

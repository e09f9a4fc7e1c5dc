#include "plan/planner.h"

#include <algorithm>

#include "base/host.h"
#include "base/quantities.h"
#include "plan/draft_run.h"
#include "plan/sglang.h"
#include "plan/stage_sizes.h"

namespace fulmen {
namespace {

constexpr int64_t kHostReserve = int64_t{96} << 20;
constexpr int64_t kGpuReserve = int64_t{4} << 30;
/// For CUDA's context and graphs, on the GPU, and for its driver on the host.
constexpr int64_t kOwnGpuReserve = int64_t{1} << 30;
constexpr int64_t kDriverReserve = int64_t{512} << 20;
constexpr int64_t kLeastReplyBytes = int64_t{64} << 20;
constexpr double kSharedMachineFraction = 0.9;

}  // namespace

MemoryPlan make_plan(const Resolved& run, const PlanSettings& settings, CheckHost check,
                     const std::optional<Capacity>& most) {
  return Planner(run, settings).plan(check, most);
}

MemoryPlan Planner::plan(CheckHost check, const std::optional<Capacity>& most) && {
  describe();
  size_stages(run_, deployment_, plan_);
  apply_engines_pools();
  find_memory(check);
  if (on_gpu()) find_host_memory(check);
  size_capture();
  for (StagePlan& stage : plan_.stages) add_working_memory(stage);
  size_caches(most);
  if (on_gpu()) check_beside_gpu(check);
  add_notes();
  return std::move(plan_);
}

void Planner::describe() {
  plan_ = {
      .model_type = run_.model.model_type,
      .engine = std::string(run_.target.rules().name),
      .kv_cache_dtype = run_.kv_cache_dtype(),
      .indexer_kv_dtype = run_.indexer_kv_dtype(),
      .index_topk = run_.model.indexer.topk,
      .page_size = run_.format.page_size,
      .context_length = run_.context_length,
      .request_length = check_range("request_length (at most context_length)",
                                    deployment_.request_length.value_or(run_.context_length), 1, run_.context_length),
      .step_rows = run_.step_rows,
      .indexer_chunk_size =
          select_indexer_chunk_size(run_.indexer_max_chunk_size, run_.context_length / run_.model.indexer.compression),
      .parallel = run_.parallel,
      .refusals = run_.target.refusals(run_.format),
      .notes = run_.target.notes(run_.asked_kv_dtype, run_.format),
      .engine_version = std::string(run_.target.rules().version)};
  for (std::string& refusal : run_.target.refusals(run_.parallel)) plan_.refusals.push_back(std::move(refusal));
  if (!run_.target.is_ours()) return;
  plan_.indexer_pass_rows = run_.indexer_pass_rows(plan_.indexer_chunk_size);
  plan_.device = on_gpu() ? "cuda" : "cpu";
  if (run_.model.expert_layers() > 0) plan_.experts_device = run_.devices.experts_on_host ? "cpu" : plan_.device;
  if (on_gpu() && !is_only_pipeline()) {
    fail("with device cuda, fulmen divides a model only by pipeline, but the plan has ", run_.parallel.ranks,
         " GPUs for ", run_.parallel.pipeline, " stages; set ", set_to("pipeline_parallel_size", run_.parallel.ranks));
  }
}

/// Each engine keeps V4's windows and compressor state in its own way.
void Planner::apply_engines_pools() {
  if (run_.model.cache_kind == CacheKind::compressed) {
    if (run_.target.is(EngineKind::sglang)) resize_for_sglang(run_, plan_);
    if (run_.target.is(EngineKind::vllm)) shared_pool_.emplace(run_, plan_.stages.back().draft_layers).resize(plan_);
  }
  plan_.blocks_per_request = blocks_for(plan_.request_length);
}

double Planner::default_fraction() const {
  switch (run_.target.rules().kind) {
    case EngineKind::vllm: return deployment_.enable_extensible_kv_cache ? 1 : 0.92;
    case EngineKind::sglang: return sglang_fraction(run_);
    case EngineKind::trtllm: return 0.9;
    case EngineKind::fulmen: break;
  }
  return memory_ == Memory::this_machine || memory_ == Memory::this_gpu ? kSharedMachineFraction : 1;
}

void Planner::find_memory(CheckHost check) {
  const auto use = [&](Memory memory, std::string_view setting, std::string_view source, int64_t bytes) {
    if (bytes < (1 << 20)) fail(setting, " is only ", bytes, " bytes; give it a unit, as in 80GiB");
    memory_ = memory;
    plan_.memory_source = source;
    plan_.memory_bytes = check_range(setting, bytes, 0, kMostBytes);
  };
  const bool ours = run_.target.is_ours();
  const bool weighed = !plan_.stages[0].memory.empty();
  if (deployment_.free_memory) {
    if (run_.target.rules().fraction_of != FractionOf::free_memory) {
      fail("free_memory is for the engine trtllm, whose fraction is of that; give gpu_memory instead");
    }
    use(Memory::free_on_gpu, "free_memory", "free on each GPU", *deployment_.free_memory);
  } else if (settings_.gpu_memory) {
    if (check == CheckHost::always && !on_gpu()) fail("gpu_memory is given, but device is cpu; set device to cuda");
    use(Memory::gpu, "gpu_memory", "each GPU", *settings_.gpu_memory);
  } else if (on_gpu()) {
    if (check == CheckHost::always || !is_budgeted()) {
      use(Memory::this_gpu, "this GPU's free memory", "this GPU",
          free_gpu_memory(run_.devices, check != CheckHost::always));
    }
  } else if (settings_.host_memory) {
    if (!ours) fail("the engine ", plan_.engine, " keeps its caches on GPUs; give gpu_memory instead of host_memory");
    use(Memory::host, "host_memory", "each host", *settings_.host_memory);
  } else if (check == CheckHost::always ||
             (ours && weighed && !is_budgeted() && !deployment_.gpus && is_only_pipeline())) {
    use(Memory::this_machine, "this machine's memory", "this machine", usable_memory());
  }
  if (check == CheckHost::always && settings_.host_memory > usable_memory()) {
    plan_.problems.push_back(concat("host_memory is ", bytes_text(settings_.host_memory.value_or(0)),
                                    ", but this machine allows only ", bytes_text(usable_memory()), "; set ",
                                    set_to("host_memory", usable_memory())));
  }
  if (!weighed && (memory_ == Memory::gpu || memory_ == Memory::host || on_gpu())) {
    fail("the size of the weights is unknown under ", run_.model.storage.unknown,
         "; give it as weights_bytes (--weights-bytes)");
  }
  plan_.memory_fraction = settings_.memory_fraction.value_or(default_fraction());
  check_number("memory_fraction", plan_.memory_fraction, 0.001, 1);
}

void Planner::find_host_memory(CheckHost check) {
  if (settings_.host_memory) {
    plan_.host_memory_source = "each host";
    plan_.host_memory_bytes =
        check_range("host_memory (with a unit, as in 512GiB)", *settings_.host_memory, 1 << 20, kMostBytes);
  } else if (check == CheckHost::always || memory_ != Memory::unknown) {
    plan_.host_memory_source = "this machine";
    plan_.host_memory_bytes = usable_memory();
  }
}

void Planner::size_capture() {
  CapturePlan& capture = plan_.capture;
  capture = {run_.captures_selections || run_.captures_experts, 4 * run_.trace_shape.selection_values()};
  try {
    capture.most_bytes_per_request = run_.capture_bytes(0, plan_.request_length);
  } catch (const Error& error) {
    if (capture.enabled)
      fail("this model cannot be captured, as ", error.what(), "; lower index_topk, or turn capture off");
  }
  if (!capture.enabled || !run_.target.is_ours()) return;
  const int64_t tokens = std::clamp<int64_t>(settings_.max_total_tokens.value_or(default_tokens()), 1, kMaxIndex);
  const int64_t longest = std::min(tokens, run_.context_length);
  const int64_t for_pool = checked_product("the capture", tokens / longest, run_.capture_bytes(0, longest)) +
                           run_.capture_bytes(0, tokens % longest) + run_.max_running * run_.capture_bytes(0, 1);
  capture.host_bytes =
      check_range("capture_memory_bytes",
                  settings_.capture_memory_bytes.value_or(std::min(for_pool, spare_host_memory() / 4)), 0, kMostBytes);
}

/// What the weights leave of it.
int64_t Planner::spare_host_memory() const {
  const int64_t memory = settings_.host_memory.value_or(usable_memory());
  const int64_t weights = plan_.stages[0].bytes_of(on_host() ? "weights" : "expert weights");
  return weights < memory ? memory - weights : memory;
}

/// A larger model is given longer and more rollouts, and its machine does not miss the share.
int64_t Planner::reply_bytes() const {
  const int64_t weights = plan_.stages[0].bytes_of("weights") + plan_.stages[0].bytes_of("expert weights");
  const int64_t wanted = kLeastReplyBytes + weights / 100 + plan_.capture.host_bytes;
  return check_range("reply_memory_bytes",
                     settings_.reply_memory_bytes.value_or(std::min(wanted, spare_host_memory() / 8)), 1, kMostBytes);
}

void Planner::add_working_memory(StagePlan& stage) const {
  const auto add = [](std::vector<MemoryItem>& items, const std::string& name, int64_t bytes, bool exact) {
    if (bytes > 0) items.push_back({name, check_range(name, bytes, 0, kMostBytes), exact});
  };
  const Scratch& scratch = run_.scratch;
  const bool runs_here = on_host() || on_gpu();
  std::vector<MemoryItem>& device = stage.memory;
  // Another engine's activations are bf16, and mostly divided with the heads.
  add(device, "activations", scratch.activations / (runs_here ? 1 : 2 * run_.parallel.attention_tensor), runs_here);
  if (run_.target.is_ours()) {
    add(device, "indexer queries", scratch.index_queries, runs_here);
    add(device, "kernel scratch", scratch.kernels, runs_here);
  } else {
    add(device, "indexer scores",
        run_.target.score_scratch(run_.format, run_.step_rows, plan_.indexer_chunk_size, run_.context_length,
                                  plan_.memory_fraction),
        false);
  }
  add(device, "capture staging", scratch.capture_staging, runs_here);
  std::vector<MemoryItem>& host = on_gpu() ? stage.host_memory : device;
  if (on_gpu()) {
    add(host, "pinned memory", scratch.pinned + scratch.capture_staging, true);
    add(host, "expert scratch", scratch.host_activations + scratch.host_kernels, true);
  }
  if (run_.draft && stage.first_layer == 0) {
    const Scratch& draft = run_.draft->run.scratch;
    add(device, "draft activations", draft.activations, runs_here);
    add(device, "draft indexer queries", draft.index_queries, runs_here);
    add(device, "draft kernel scratch", draft.kernels, runs_here);
    add(host, "draft pinned memory", on_gpu() ? draft.pinned : 0, true);
    add(host, "draft expert scratch", draft.host_activations + draft.host_kernels, true);
    add(host, "draft states", 4 * run_.draft_state_values(), true);
  }
  if (runs_here) add(host, "pipeline buffers", 2 * scratch.message, true);
  if (runs_here && stage.first_layer == 0) {
    add(host, "captures", plan_.capture.host_bytes, true);
    add(host, "replies", reply_bytes(), false);
  }
  if (on_gpu()) add(host, "host reserve", kHostReserve + kDriverReserve, false);
  const int64_t usual = on_host() ? kHostReserve : on_gpu() ? kOwnGpuReserve : kGpuReserve;
  add(device, "reserve", settings_.reserve.value_or(usual), false);
}

}  // namespace fulmen

#include <algorithm>

#include "base/quantities.h"
#include "plan/planner.h"
#include "plan/stage_sizes.h"

namespace fulmen {

void Planner::check_fit(const Capacity& capacity, const std::vector<int64_t>& rooms) {
  const Capacity possible = capacity_within(rooms, std::max<int64_t>(capacity.blocks, 1), capacity.slots);
  const bool needs_context =
      !settings_.max_total_tokens && (settings_.context_length || run_.target.rules().kind == EngineKind::vllm);
  if (possible.blocks == 0) {
    plan_.problems.push_back(no_room(plan_.stages[std::ranges::min_element(rooms) - rooms.begin()]));
  } else if (run_.target.is(EngineKind::vllm) && needs_context && possible.blocks >= capacity.blocks &&
             capacity.blocks <= blocks_for(run_.context_length)) {
    plan_.problems.push_back(too_small_for_vllm(capacity.blocks));
  } else if (capacity.blocks == 0) {
    const int64_t blocks = needs_context ? ceil_div(run_.context_length, plan_.page_size) : 1;
    int64_t least = 0;
    for (const StagePlan& stage : plan_.stages) {
      least = std::max(least, slot_bytes(stage.cache, capacity.slots) +
                                  checked_product("a request", blocks, stage.cache.bytes_per_block));
    }
    plan_.problems.push_back(concat("kv_cache_memory_bytes holds not even one page; raise ",
                                    set_to("kv_cache_memory_bytes", least), " or more"));
  } else if (possible.blocks < capacity.blocks) {
    std::string remedy = settings_.max_total_tokens ? set_to("max_total_tokens", possible.tokens)
                                                    : set_to("kv_cache_memory_bytes", std::ranges::min(rooms));
    if (needs_context && possible.tokens < run_.context_length)
      remedy += " and " + set_to("context_length", possible.tokens);
    plan_.problems.push_back(concat("a cache of ", capacity.tokens, " tokens does not fit in the ",
                                    bytes_text(plan_.memory_bytes), " of ", plan_.memory_source, "; lower ", remedy));
  } else if (capacity.tokens < run_.context_length && !settings_.max_total_tokens) {
    const std::string text = concat("the caches hold ", capacity.tokens, " tokens, fewer than the context of ",
                                    run_.context_length, "; lower ", set_to("context_length", capacity.tokens),
                                    ", or choose smaller cache dtypes or more memory");
    (needs_context ? plan_.problems : plan_.warnings).push_back(text);
  }
}

/// vLLM starts only if a whole context fits beside one block that it never uses.
std::string Planner::too_small_for_vllm(int64_t blocks) const {
  int64_t block_bytes = 0;
  for (const StagePlan& stage : plan_.stages) block_bytes = std::max(block_bytes, stage.cache.bytes_per_block);
  const int64_t needed = checked_product("a request", blocks_for(run_.context_length), block_bytes);
  int64_t longest = 0;
  for (int64_t step = kMaxContext; step > 0; step /= 2) {
    if (longest + step < run_.context_length && blocks_for(longest + step) < blocks) longest += step;
  }
  std::string remedy = settings_.kv_cache_memory_bytes
                           ? "raise " + set_to("kv_cache_memory_bytes", needed + block_bytes)
                           : "choose smaller cache dtypes or more memory";
  if (shared_pool_) remedy = "lower chunked_prefill_size (--max-num-batched-tokens), or " + remedy;
  if (longest > 0) remedy = concat("lower ", set_to("context_length", longest), ", or ", remedy);
  return concat("vllm needs ", bytes_text(needed), " for one request with the context of ", run_.context_length,
                ", and the caches have ", bytes_text(std::max<int64_t>(blocks - 1, 0) * block_bytes), "; ", remedy);
}

/// Whether cache_room would grow without it.
bool Planner::takes_room(const MemoryItem& item) const {
  if (memory_ == Memory::free_on_gpu) return false;
  if (item.name == "weights") return memory_ != Memory::this_machine;
  return run_.target.rules().fraction_of != FractionOf::weights_and_cache;
}

/// Blames the largest item that has to be in memory.
std::string Planner::no_room(const StagePlan& stage) const {
  MemoryItem largest = {"one page", stage.cache.bytes_per_block};
  for (const MemoryItem& item : stage.memory) {
    if (item.bytes > largest.bytes && (takes_room(item) || (item.name == "weights" && stage.copied_weight_bytes > 0)))
      largest = item;
  }
  std::string remedy = "lower chunked_prefill_size (--chunked-prefill-size) and max_running_requests";
  if (largest.name == "weights") {
    remedy = on_host() ? "raise host_memory (--host-memory) or pipeline_parallel_size, or use a smaller release"
                       : "use more GPUs (--gpus) or a smaller release";
    if (on_host() && stage.copied_weight_bytes > 0) {
      remedy =
          "weights that are quantised or rearranged at load must stay in memory, so add some, raise "
          "pipeline_parallel_size, or use a GGUF release, which can be paged from disk";
    }
    if (on_gpu()) {
      const bool holds_experts = run_.model.expert_layers() > 0 && !run_.devices.experts_on_host;
      remedy = concat(holds_experts ? "keep the experts on the host (--experts-device cpu), " : "",
                      "give each of more GPUs a stage (--pipeline-parallel-size), or use a smaller release");
    }
  }
  if (largest.name == "one page") remedy = "lower page_size (--page-size)";
  if (largest.name == "draft weights") remedy = "use a smaller draft model, or the method ngram";
  if (largest.name == "weight updates") remedy = "an update needs room for two sets of weights, so add memory or ranks";
  if (largest.name == "reserve") remedy = "lower reserve (--reserve), or allow more memory";
  if (largest.name == "captures") remedy = "lower capture_memory_bytes (--capture-memory-bytes)";
  if (largest.name == "replies") remedy = "lower reply_memory_bytes (--reply-memory-bytes)";
  if (largest.name == "indexer queries" || largest.name == "kernel scratch")
    remedy = "lower indexer_scratch_bytes (--indexer-scratch-bytes) or threads";
  if (stage.total_bytes() < plan_.memory_bytes && plan_.memory_fraction < 1)
    remedy += ", or raise memory_fraction (--memory-fraction)";
  return concat("there is no room for a cache: ", plan_.memory_source, " has ", bytes_text(plan_.memory_bytes),
                ", of which ", 100 * plan_.memory_fraction, "% may be used, and the largest need is ",
                bytes_text(largest.bytes), " for ", largest.name, "; ", remedy);
}

/// The host must hold its share, and a GPU that the plan was told the size of must really have that much free.
void Planner::check_beside_gpu(CheckHost check) {
  const StagePlan& stage = *std::ranges::max_element(plan_.stages, {}, &StagePlan::host_total_bytes);
  if (!plan_.host_memory_source.empty() && stage.host_total_bytes() > plan_.host_memory_bytes) {
    const MemoryItem& largest = *std::ranges::max_element(stage.host_memory, {}, &MemoryItem::bytes);
    const std::string text =
        concat("the host needs ", bytes_text(stage.host_total_bytes()), ", with ", bytes_text(largest.bytes), " for ",
               largest.name, ", and ", plan_.host_memory_source, " has ", bytes_text(plan_.host_memory_bytes));
    const int64_t without_weights =
        stage.host_total_bytes() - stage.bytes_of("expert weights") + stage.copied_weight_bytes;
    if (!settings_.host_memory && without_weights < plan_.host_memory_bytes) {
      plan_.warnings.push_back(text + ", so experts will be read from disk as they are used, which is slow");
    } else {
      plan_.problems.push_back(concat(text, "; raise ", set_to("host_memory", stage.host_total_bytes()), " or more"));
    }
  }
  if (check != CheckHost::always || memory_ != Memory::gpu || !plan_.problems.empty()) return;
  // Half the reserve stands for the context, which is already there. Graphs need the rest.
  const StagePlan& fullest = *std::ranges::max_element(plan_.stages, {}, &StagePlan::total_bytes);
  const int64_t needed = fullest.total_bytes() - fullest.bytes_of("reserve") / 2;
  if (const int64_t free = free_gpu_memory(run_.devices, false); needed > free) {
    plan_.problems.push_back(concat("gpu_memory is ", bytes_text(plan_.memory_bytes), ", but this GPU has only ",
                                    bytes_text(free), " free; lower ", set_to("gpu_memory", free)));
  }
}

void Planner::add_notes() {
  const StagePlan& fullest = *std::ranges::max_element(plan_.stages, {}, &StagePlan::total_bytes);
  const bool overflows =
      memory_ != Memory::unknown && memory_ != Memory::free_on_gpu && fullest.total_bytes() > plan_.memory_bytes;
  const bool host_overflows =
      !plan_.host_memory_source.empty() && std::ranges::any_of(plan_.stages, [&](const StagePlan& stage) {
        return stage.host_total_bytes() > plan_.host_memory_bytes;
      });
  plan_.fits = plan_.problems.empty() && !(overflows && on_host()) && !host_overflows;
  if (plan_.problems.empty() && overflows) {
    plan_.warnings.push_back(
        concat("the whole plan takes ", bytes_text(fullest.total_bytes()), " and ", plan_.memory_source, " has ",
               bytes_text(plan_.memory_bytes),
               on_host() ? ", so weights will be read from disk as they are used, which is slow"
                         : ", so a long prefill may run out; lower memory_fraction (--memory-fraction)"));
  }
  if (plan_.weights_source.empty()) {
    plan_.notes.push_back(concat("weights are left out: their size is unknown under ", run_.model.storage.unknown,
                                 "; give weights_bytes"));
  }
  if (plan_.weights_source == "index") {
    plan_.notes.push_back(concat("the size of the weights is the total in ", kShardIndex,
                                 ", which also counts any draft layers and vision tower"));
  }
  if (shared_pool_) {
    plan_.notes.push_back(
        concat("vllm counts ", bytes_text(plan_.cache.bytes_per_request),
               " of windows and compressor state for each request, as it keeps them for every token of the steps under "
               "way; a smaller chunked_prefill_size (--max-num-batched-tokens) lowers that"));
  }
  if (!run_.target.is_ours()) return;
  if (run_.model.derives_indexer) {
    plan_.notes.emplace_back(kDerivedIsSlow);
  }
  if (settings_.enable_return_indexer_topk && !run_.captures_selections) {
    plan_.warnings.emplace_back(
        "enable_return_indexer_topk does nothing, as this model has no indexer; index_topk would derive one");
  }
  if (run_.model.selecting_layers() == 0 && settings_.attention_config.resolve_indexer_kv_dtype("auto") != "auto") {
    plan_.warnings.emplace_back(
        "indexer_kv_dtype does nothing, as this model has no indexer; index_topk would derive one");
  }
  if (settings_.enable_return_routed_experts && !run_.captures_experts) {
    plan_.warnings.emplace_back("enable_return_routed_experts does nothing, as this model has no experts");
  }
  if (settings_.experts_device != "auto" && run_.model.expert_layers() == 0) {
    plan_.warnings.emplace_back("experts_device does nothing, as this model has no experts");
  }
  if (!on_gpu() && (!on_host() || !is_only_pipeline())) {
    plan_.notes.emplace_back(
        "this is an estimate; set device to cuda for fulmen's own engine, which splits only by pipeline, or engine to "
        "vllm, sglang or trtllm for their rules");
  }
}

}  // namespace fulmen

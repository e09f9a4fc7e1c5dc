#include "plan/engines.h"

#include <algorithm>
#include <cmath>

#include "base/names.h"

namespace fulmen {
namespace {

/// Stands in where no GPU is named.
constexpr int64_t kUsualGpuMemory = 80 * kGiB;

constexpr std::array<EngineRules, 4> kRules = {{
    {EngineKind::fulmen,
     "fulmen",
     "",
     ExtraLayers::first,
     FractionOf::everything,
     false,
     false,
     false,
     {64, 64, 256, 64}},
    {EngineKind::vllm,
     "vllm",
     "0.36.0",
     ExtraLayers::before_last,
     FractionOf::everything,
     true,
     true,
     false,
     {16, 64, 256, 128}},
    {EngineKind::sglang,
     "sglang",
     "1.0.1",
     ExtraLayers::last,
     FractionOf::weights_and_cache,
     false,
     false,
     false,
     {1, 64, 256, 128}},
    {EngineKind::trtllm,
     "trtllm",
     "main of December 2026",
     ExtraLayers::first,
     FractionOf::free_memory,
     false,
     true,
     true,
     {32, 32, 128, 128}},
}};

constexpr Names<std::size_t, 6> kEngines = {
    {{{"fulmen", 0}, {"vllm", 1}, {"sglang", 2}, {"trtllm", 3}, {"tensorrt-llm", 3}, {"tensorrt_llm", 3}}}};
constexpr Names<GpuGeneration, 8> kGenerations = {{{{"auto", GpuGeneration::unknown},
                                                    {"ampere", GpuGeneration::ampere},
                                                    {"hopper", GpuGeneration::hopper},
                                                    {"blackwell", GpuGeneration::blackwell},
                                                    {"sm120", GpuGeneration::sm120},
                                                    {"sm80", GpuGeneration::ampere},
                                                    {"sm90", GpuGeneration::hopper},
                                                    {"sm100", GpuGeneration::blackwell}}}};

}  // namespace

Target::Target(const PlanSettings& settings, const ModelDescription& model)
    : rules_(kRules[kEngines.parse("engine", settings.deployment.engine)]),
      model_(model),
      settings_(settings),
      generation_(kGenerations.parse("gpu_generation", settings.deployment.gpu_generation)),
      gpu_memory_(settings.engine.gpu_memory.value_or(kUsualGpuMemory)) {}

bool Target::has_own_indexer() const {
  return model_.cache_kind != CacheKind::grouped || model_.indexer.block_size > 0;
}

bool Target::takes_mxfp4() const {
  return model_.cache_kind == CacheKind::compressed ||
         (model_.cache_kind == CacheKind::latent && !is(EngineKind::vllm));
}

bool Target::has_fp4_rows() const {
  return !is_ours() && model_.cache_kind == CacheKind::latent &&
         lower_case(settings_.engine.kv_cache_dtype) == kFp4Rows;
}

bool Target::has_backend(std::string_view name) const {
  return is(EngineKind::vllm) && lower_case(settings_.deployment.attention_backend) == name;
}

/// An A100 has the memory, but vLLM gives it the small GPUs' defaults.
bool Target::is_large_for_vllm() const { return gpu_memory_ >= 70 * kGiB && generation_ != GpuGeneration::ampere; }

bool Target::packs_v4_rows() const {
  if (is(EngineKind::trtllm)) return is_before_blackwell();
  return !has_backend("flashinfer_mla_sparse_dsv4") || generation_ == GpuGeneration::sm120;
}

int64_t Target::default_page_size() const {
  if (model_.cache_kind == CacheKind::grouped) return rules_.page_sizes[has_own_indexer() ? 3 : 0];
  return rules_.page_sizes[model_.cache_kind == CacheKind::latent ? 1 : 2];
}

int64_t Target::default_chunk_rows() const {
  if (is_ours()) return 512;
  if (is(EngineKind::trtllm)) return 8192;
  if (gpu_memory_ >= 160 * kGiB) return 16384;
  if (is(EngineKind::vllm)) return is_large_for_vllm() ? 8192 : 2048;
  if (gpu_memory_ >= 60 * kGiB) return 8192;
  return gpu_memory_ >= 20 * kGiB ? 4096 : 2048;
}

int64_t Target::default_max_running() const {
  if (!is(EngineKind::vllm)) return 256;
  const int64_t usual = is_large_for_vllm() ? 1024 : 256;
  const int64_t step = settings_.engine.chunked_prefill_size.value_or(usual);
  return step > 0 ? std::min(usual, step) : usual;
}

KeyDtype Target::default_key_dtype() const {
  const bool usual = is(EngineKind::trtllm) && model_.cache_kind == CacheKind::compressed && !is_before_blackwell();
  return usual || settings_.deployment.enable_fp4_indexer ? KeyDtype::mxfp4 : model_.indexer.default_dtype;
}

KvDtype Target::stored_kv_dtype(std::optional<KvDtype> asked) const {
  if (is_ours()) return asked.value_or(KvDtype::bf16);
  const bool latent = model_.cache_kind == CacheKind::latent;
  const bool blackwell = generation_ == GpuGeneration::blackwell;
  const bool sm120 = generation_ == GpuGeneration::sm120;
  // For V3.2 and GLM, SGLang goes by the GPU, whatever the release asks for.
  const bool fp8_by_default = latent && is(EngineKind::sglang)
                                  ? blackwell || sm120
                                  : model_.storage.asks_for_fp8_cache || (latent && is(EngineKind::vllm) && sm120);
  const KvDtype dtype = asked.value_or(fp8_by_default ? KvDtype::fp8 : KvDtype::bf16);
  if (model_.cache_kind == CacheKind::compressed)
    return packs_v4_rows() && asked.value_or(KvDtype::fp8) == KvDtype::fp8 ? KvDtype::fp8_ds_mla : dtype;
  if (!latent || dtype != KvDtype::fp8 || is(EngineKind::trtllm)) return dtype;
  const bool plain = has_backend("flashinfer_mla_sparse") || (blackwell && !has_backend("flashmla_sparse"));
  return plain ? KvDtype::fp8 : KvDtype::fp8_ds_mla;
}

int64_t Target::score_scratch(const CacheFormat& format, int64_t step_rows, int64_t chunk_size, int64_t context_length,
                              double fraction) const {
  if (model_.selecting_layers() == 0) return 0;
  const IndexerSpec& indexer = model_.indexer;
  const int64_t keys = context_length / indexer.compression;
  const int64_t row_bytes = 4 * indexer.groups() * ceil_div(keys, std::max<int64_t>(indexer.block_size, 1));
  const auto within = [&](int64_t rows, int64_t cap) {
    return std::min(checked_product("the scores", rows, row_bytes), cap);
  };
  if (rules_.kind == EngineKind::trtllm) return within(std::min(step_rows, chunk_size), 4 * (int64_t{1} << 31));
  if (rules_.kind == EngineKind::sglang) {
    return within(step_rows, std::llround(0.2 * (1 - fraction) * static_cast<double>(gpu_memory_)));
  }
  // vLLM also gathers the keys of many contexts.
  const int64_t factor = check_range(
      "sparse_mla_prefill_workspace_factor",
      settings_.deployment.sparse_mla_prefill_workspace_factor.value_or(context_length <= 262144 ? 5 : 2), 2, 1024);
  const int64_t gathered =
      indexer.block_size > 0 ? 0 : 8 * factor * keys * key_bytes(format.key_dtype, indexer.dim).total();
  return within(step_rows, 512 * kMiB) + gathered;
}

std::vector<std::pair<GpuGeneration, KvDtype>> Target::other_rows(std::optional<KvDtype> asked, KvDtype planned) const {
  std::vector<std::pair<GpuGeneration, KvDtype>> found;
  if (generation_ != GpuGeneration::unknown) return found;
  Target other = *this;
  for (const GpuGeneration generation : {GpuGeneration::hopper, GpuGeneration::blackwell}) {
    other.generation_ = generation;
    if (const KvDtype dtype = other.stored_kv_dtype(asked); dtype != planned) found.emplace_back(generation, dtype);
  }
  return found;
}

std::vector<std::string> Target::notes(std::optional<KvDtype> asked, const CacheFormat& format) const {
  std::vector<std::string> found;
  if (is_ours() || generation_ != GpuGeneration::unknown) return found;
  for (const auto& [generation, dtype] : other_rows(asked, format.kv_dtype)) {
    found.push_back(concat("on ", kGenerations.name_of(generation), " GPUs ", rules_.name, " stores ", name_of(dtype),
                           " rows instead; set gpu_generation to plan for that"));
  }
  if (format.key_dtype == KeyDtype::mxfp4 && takes_mxfp4())
    found.emplace_back("an mxfp4 indexer cache needs a Blackwell GPU");
  if (has_fp4_rows()) found.push_back(concat(kFp4Rows, " rows need a Blackwell GPU"));
  return found;
}

bool Target::is_checked(std::optional<KvDtype> asked, const CacheFormat& format) const {
  if (is_ours()) return true;
  const Deployment& deployment = settings_.deployment;
  if (deployment.mtp || deployment.mtp_layers.value_or(0) > 0 || model_.cache_kind == CacheKind::grouped ||
      model_.selecting_layers() == 0 || !refusals(format).empty() || !other_rows(asked, format.kv_dtype).empty()) {
    return false;
  }
  if (is(EngineKind::sglang)) {
    // Only twentieths give a block a whole number of bytes.
    const double twentieths = 20 * deployment.swa_full_tokens_ratio.value_or(0);
    return generation_ != GpuGeneration::sm120 && settings_.engine.pipeline_parallel_size == 1 &&
           twentieths == std::round(twentieths);
  }
  // TensorRT-LLM's code needs a GPU, so there is only a log of GLM-5 to go by.
  return is(EngineKind::vllm) || (model_.cache_kind == CacheKind::latent && format.kv_dtype == KvDtype::bf16 &&
                                  format.key_dtype == KeyDtype::fp8);
}

}  // namespace fulmen

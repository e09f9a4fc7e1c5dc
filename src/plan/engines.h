#pragma once

// What each engine does differently. docs/memory.md says what has been checked.

#include <array>
#include <string>
#include <vector>

#include "family/description.h"
#include "fulmen/plan.h"
#include "memory/cache_layout.h"

namespace fulmen {

enum class EngineKind : uint8_t { fulmen, vllm, sglang, trtllm };
enum class GpuGeneration : uint8_t { unknown, ampere, hopper, blackwell, sm120 };

/// The stages that take one more layer, where they cannot all have the same number.
enum class ExtraLayers : uint8_t { first, last, before_last };

/// What the memory fraction is a fraction of.
enum class FractionOf : uint8_t { everything, weights_and_cache, free_memory };

struct EngineRules {
  EngineKind kind;
  std::string_view name;
  std::string_view version;  ///< that the rules follow
  ExtraLayers extra_layers;
  FractionOf fraction_of;
  bool replicas_share_experts;
  bool dense_follows_attention;  ///< under data-parallel attention, each replica has its own dense MLPs and head
  bool replicates_embedding;
  std::array<int64_t, 4> page_sizes;  ///< for a dense model, V3.2 or GLM, V4, and M3
};

/// vLLM's rows of FP4 latents. No kernel of ours reads them, so they are no KvDtype.
inline constexpr std::string_view kFp4Rows = "nvfp4_ds_mla";

/// An engine on some hardware.
class Target {
 public:
  Target(const PlanSettings& settings, const ModelDescription& model);

  [[nodiscard]] const EngineRules& rules() const { return rules_; }
  [[nodiscard]] const PlanSettings& settings() const { return settings_; }
  [[nodiscard]] bool is(EngineKind kind) const { return rules_.kind == kind; }
  [[nodiscard]] bool is_ours() const { return is(EngineKind::fulmen); }
  [[nodiscard]] int64_t gpu_memory() const { return gpu_memory_; }
  /// The format then says fp8_ds_mla, and only the size of a row differs.
  [[nodiscard]] bool has_fp4_rows() const;

  [[nodiscard]] int64_t default_page_size() const;
  [[nodiscard]] int64_t default_chunk_rows() const;
  [[nodiscard]] int64_t default_max_running() const;
  [[nodiscard]] KeyDtype default_key_dtype() const;
  /// The row format that it stores when asked for this one.
  [[nodiscard]] KvDtype stored_kv_dtype(std::optional<KvDtype> asked) const;
  /// The scores that another engine's prefill holds.
  [[nodiscard]] int64_t score_scratch(const CacheFormat& format, int64_t step_rows, int64_t chunk_size,
                                      int64_t context_length, double fraction) const;
  /// Where the answer depends on a GPU generation that was not given.
  [[nodiscard]] std::vector<std::string> notes(std::optional<KvDtype> asked, const CacheFormat& format) const;
  /// Whether the blocks that a budget buys have been checked against the engine's own code or its logs.
  [[nodiscard]] bool is_checked(std::optional<KvDtype> asked, const CacheFormat& format) const;

  // refusals.cpp
  [[nodiscard]] std::vector<std::string> refusals(const CacheFormat& format) const;
  /// Those that no other dtype or page size would avoid.
  [[nodiscard]] std::vector<std::string> refusals(const ParallelSizes& parallel) const;

 private:
  [[nodiscard]] bool has_own_indexer() const;
  [[nodiscard]] bool takes_mxfp4() const;
  [[nodiscard]] bool has_backend(std::string_view name) const;
  [[nodiscard]] bool is_large_for_vllm() const;
  [[nodiscard]] bool packs_v4_rows() const;
  [[nodiscard]] bool is_before_blackwell() const {
    return generation_ == GpuGeneration::ampere || generation_ == GpuGeneration::hopper;
  }
  /// The generations on which it would store other rows, if none was given.
  [[nodiscard]] std::vector<std::pair<GpuGeneration, KvDtype>> other_rows(std::optional<KvDtype> asked,
                                                                          KvDtype planned) const;
  [[nodiscard]] std::string refusal(std::string_view setting, std::string_view value, std::string_view remedy) const;
  [[nodiscard]] std::string refuse_rows(const CacheFormat& format) const;
  [[nodiscard]] std::string refuse_keys(const CacheFormat& format) const;
  [[nodiscard]] std::string refuse_pages(const CacheFormat& format) const;

  const EngineRules& rules_;
  const ModelDescription& model_;
  PlanSettings settings_;
  GpuGeneration generation_;
  int64_t gpu_memory_;
};

}  // namespace fulmen

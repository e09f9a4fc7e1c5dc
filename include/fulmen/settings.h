#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fulmen/chunks.h"

namespace fulmen {

struct AttentionConfig {
  std::string indexer_kv_dtype = "auto";
  std::optional<bool> use_fp4_indexer_cache;  ///< deprecated: true means mxfp4, and false changes nothing

  /// The one place that validates and resolves the indexer's dtype. It returns a dtype's first name, or
  /// `family_default` for auto.
  [[nodiscard]] std::string resolve_indexer_kv_dtype(std::string_view family_default) const;
  /// Equal for every spelling of one choice, in any process.
  [[nodiscard]] std::string compute_hash() const;
  /// The warning to give, or nothing.
  [[nodiscard]] std::string deprecation() const;
};

/// Speculative decoding, under vLLM's names. It changes no result; see docs/engine.md.
struct SpeculativeConfig {
  std::string method;  ///< ngram, mtp or draft_model; if empty, it follows from the other fields
  std::optional<std::int64_t> num_speculative_tokens;
  std::optional<std::int64_t> num_draft_tokens;  ///< SGLang's count, which is one higher
  std::string model;
  std::optional<std::int64_t> prompt_lookup_min;
  std::optional<std::int64_t> prompt_lookup_max;
  std::optional<bool> adaptive;
};

/// A setting in any spelling, and its value as text. Without a value, only the name is checked.
struct Assignment {
  std::string name;
  std::optional<std::string> value;
};

/// describe_settings() says what each one means. Where a number is unset, the engine chooses it.
struct EngineSettings {
  std::string dtype = "auto";
  std::string kv_cache_dtype = "auto";
  AttentionConfig attention_config;
  std::optional<std::int64_t> page_size;
  std::optional<std::int64_t> chunked_prefill_size;
  std::int64_t indexer_max_chunk_size = kDefaultIndexerChunkSize;
  std::optional<std::int64_t> indexer_scratch_bytes;
  std::int64_t threads = 0;
  std::int64_t pipeline_parallel_size = 1;
  std::optional<std::int64_t> context_length;
  std::optional<std::int64_t> max_total_tokens;
  std::optional<std::int64_t> kv_cache_memory_bytes;
  std::optional<std::int64_t> host_memory;
  std::optional<std::int64_t> gpu_memory;
  std::optional<double> memory_fraction;
  std::optional<std::int64_t> reserve;
  std::optional<std::int64_t> max_running_requests;
  bool disable_radix_cache = false;
  std::optional<std::int64_t> index_topk;
  std::optional<std::int64_t> index_keep_first;
  std::optional<std::int64_t> index_window;
  std::optional<bool> indexer_hadamard;
  std::string json_model_override_args;
  bool enable_return_indexer_topk = false;
  bool enable_return_routed_experts = false;
  std::optional<std::int64_t> capture_memory_bytes;
  std::optional<std::int64_t> reply_memory_bytes;
  std::string device = "cpu";
  std::string experts_device = "auto";
  bool disable_cuda_graph = false;
  std::string quantization = "auto";
  SpeculativeConfig speculative_config;
  std::string indexer;
  std::string prefix_cache_dir;
  std::optional<std::int64_t> prefix_cache_dir_bytes;
  bool enable_weight_updates = false;
  std::string weight_version = "default";
  // These concern text, so only the Python package reads them.
  std::string tool_call_parser = "auto";
  std::string reasoning_parser = "auto";
  std::string chat_template;
  std::string default_chat_template_kwargs;

  /// Sets one from text, such as "page-size" or "attention_config.indexer_kv_dtype". "attention_config" and
  /// "speculative_config" take a JSON object, which leaves alone the keys that it does not name.
  void set(std::string_view name, std::string_view value);
  /// Sets all from one source, in order. Returns a warning for each setting that the source repeats.
  std::vector<std::string> apply(std::span<const Assignment> assignments);
  /// Every setting by its name, as a JSON object.
  [[nodiscard]] std::string to_json() const;
};

/// Where a model is to run, if not in this engine on this machine. Only plans read it.
struct Deployment {
  std::string engine = "fulmen";
  std::optional<std::int64_t> gpus;
  std::string gpu_generation = "auto";
  std::optional<std::int64_t> free_memory;
  std::optional<std::int64_t> weights_bytes;
  std::optional<std::int64_t> tensor_parallel_size;
  std::int64_t data_parallel_size = 1;
  std::optional<std::int64_t> expert_parallel_size;
  bool enable_dp_attention = false;
  bool enable_expert_parallel = false;
  bool mtp = false;
  std::optional<std::int64_t> mtp_layers;
  std::optional<std::int64_t> request_length;
  bool disable_overlap_schedule = false;
  // vLLM's
  std::string attention_backend = "auto";
  std::optional<std::int64_t> sparse_mla_prefill_workspace_factor;
  bool enable_extensible_kv_cache = true;
  // SGLang's
  std::optional<std::int64_t> attn_dp_size;
  std::optional<std::int64_t> cuda_graph_max_bs_decode;
  bool disable_decode_cuda_graph = false;
  bool disable_prefill_cuda_graph = false;
  std::string moe_a2a_backend = "none";
  std::optional<double> swa_full_tokens_ratio;
  bool enable_fp4_indexer = false;
  bool language_model_only = false;
};

struct PlanSettings {
  EngineSettings engine;
  Deployment deployment;

  /// As in EngineSettings, for the names of both parts.
  void set(std::string_view name, std::string_view value);
  std::vector<std::string> apply(std::span<const Assignment> assignments);
};

struct SettingInfo {
  std::string_view name;
  std::string_view help;
  bool is_switch;
  std::vector<std::string_view> aliases;  ///< other engines' names for it
  std::vector<std::string> opposites;     ///< names that set a switch the other way
};

/// The one declaration that flags, YAML keys and keywords are made from.
std::vector<SettingInfo> describe_settings();
std::vector<SettingInfo> describe_deployment_settings();

}  // namespace fulmen

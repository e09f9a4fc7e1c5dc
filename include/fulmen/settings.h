#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fulmen {

struct AttentionConfig {
  std::string indexer_kv_dtype = "auto";
};

/// describe_settings() says what each one means. Where a number is unset, the engine chooses it.
struct EngineSettings {
  std::string dtype = "auto";
  std::string kv_cache_dtype = "auto";
  AttentionConfig attention_config;
  std::int64_t page_size = 64;
  std::int64_t chunked_prefill_size = 512;
  std::int64_t threads = 0;
  std::optional<std::int64_t> context_length;
  std::optional<std::int64_t> max_total_tokens;
  std::optional<std::int64_t> index_topk;
  std::optional<std::int64_t> index_keep_first;
  std::optional<std::int64_t> index_window;
  std::optional<bool> indexer_hadamard;
  bool enable_return_indexer_topk = false;

  /// Sets one by its name, such as "page_size" or "attention_config.indexer_kv_dtype", from text.
  void set(std::string_view name, std::string_view value);
};

struct SettingInfo {
  std::string_view name;
  std::string_view help;
  bool is_switch;
};

/// The one declaration that flags and keywords are made from.
std::vector<SettingInfo> describe_settings();

}  // namespace fulmen

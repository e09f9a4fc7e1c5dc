#include "fulmen/settings.h"

#include <charconv>
#include <variant>

#include "base/names.h"
#include "base/sizes.h"

namespace fulmen {
namespace {

struct Setting {
  std::string_view name;
  std::variant<std::string*, int64_t*, std::optional<int64_t>*, bool*, std::optional<bool>*> field;
  std::string_view help;
};

std::vector<Setting> declare(EngineSettings& s) {
  return {
      {"dtype", &s.dtype, "precision of activations: auto (fp32), fp32 or bf16"},
      {"kv_cache_dtype", &s.kv_cache_dtype,
       "attention cache: auto (bf16, or fp32 if dtype is set to fp32), bf16 or fp32"},
      {"attention_config.indexer_kv_dtype", &s.attention_config.indexer_kv_dtype,
       "indexer cache: auto (fp8), fp8, mxfp4, bf16 or fp32"},
      {"index_topk", &s.index_topk,
       "positions that each token attends to; gives a dense model a derived indexer (default: the model's)"},
      {"index_keep_first", &s.index_keep_first,
       "first positions that are always attended, counted in index_topk (default: 0; 4 for a derived indexer)"},
      {"index_window", &s.index_window,
       "latest positions that are always attended, counted in index_topk (default: 0; 60 for a derived indexer)"},
      {"indexer_hadamard", &s.indexer_hadamard,
       "true or false: rotate index queries and keys (default: for DeepSeek and GLM with fp8 or mxfp4 keys)"},
      {"context_length", &s.context_length, "most tokens in a request, prompt and reply (default: the model's)"},
      {"max_total_tokens", &s.max_total_tokens,
       "tokens that the caches hold (default: a whole context and at least 65536, within half the memory)"},
      {"page_size", &s.page_size, "tokens in a cache page (default: 64)"},
      {"chunked_prefill_size", &s.chunked_prefill_size, "prompt tokens in one pass; -1: no limit (default: 512)"},
      {"threads", &s.threads, "worker threads (default: 0, every core allowed)"},
      {"enable_return_indexer_topk", &s.enable_return_indexer_topk, "let requests ask for each token's selection"},
  };
}

void parse(std::string_view /*name*/, std::string_view text, std::string& value) { value = text; }

void parse(std::string_view name, std::string_view text, int64_t& value) {
  int64_t parsed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), parsed);
  if (error != std::errc() || end != text.data() + text.size())
    fail(name, " is '", text, "'; it must be a whole number");
  value = parsed;
}

void parse(std::string_view name, std::string_view text, bool& value) {
  constexpr Names<bool, 4> kFlags = {{{{"true", true}, {"false", false}, {"1", true}, {"0", false}}}};
  value = kFlags.parse(concat("value of ", name), text);
}

template <class Value>
void parse(std::string_view name, std::string_view text, std::optional<Value>& value) {
  if (lower_case(text) == "auto") {
    value.reset();
    return;
  }
  Value parsed = {};
  parse(name, text, parsed);
  value = parsed;
}

}  // namespace

void EngineSettings::set(std::string_view name, std::string_view value) {
  std::vector<std::string_view> names;
  for (const Setting& setting : declare(*this)) {
    if (setting.name == name) {
      std::visit([&](auto* field) { parse(name, value, *field); }, setting.field);
      return;
    }
    names.push_back(setting.name);
  }
  fail_unknown_name("setting", name, names);
}

std::vector<SettingInfo> describe_settings() {
  EngineSettings defaults;
  std::vector<SettingInfo> result;
  for (const Setting& setting : declare(defaults)) {
    result.push_back({setting.name, setting.help, std::holds_alternative<bool*>(setting.field)});
  }
  return result;
}

}  // namespace fulmen

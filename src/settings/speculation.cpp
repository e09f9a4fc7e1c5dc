#include "settings/speculation.h"

#include <algorithm>

#include "base/names.h"

namespace fulmen {
namespace {

constexpr int64_t kMostDraftTokens = 64;
constexpr int64_t kLongestMatch = 1024;

constexpr Names<DraftMethod, 6> kMethods = {{{{"none", DraftMethod::none},
                                              {"ngram", DraftMethod::ngram},
                                              {"mtp", DraftMethod::mtp},
                                              {"draft_model", DraftMethod::draft_model},
                                              {"ngram_gpu", DraftMethod::ngram},
                                              {"standalone", DraftMethod::draft_model}}}};

DraftMethod read_method(const SpeculativeConfig& config) {
  if (asks_for_draft_layers(config)) return DraftMethod::mtp;
  if (!config.method.empty()) return kMethods.parse("speculative_config.method", config.method);
  if (config.model == "ngram" || config.model == "[ngram]") return DraftMethod::ngram;  // as vLLM reads it
  return config.model.empty() ? DraftMethod::none : DraftMethod::draft_model;
}

}  // namespace

bool asks_for_draft_layers(const SpeculativeConfig& config) {
  const std::string method = lower_case(config.method);
  if (method.ends_with("mtp") || method == "nextn") return true;
  return config.model.empty() && (method == "eagle" || (method.empty() && config.num_speculative_tokens));
}

bool asks_for_speculation(const SpeculativeConfig& config) {
  return config.method.empty() ? config.num_speculative_tokens || !config.model.empty()
                               : lower_case(config.method) != "none";
}

Speculation::Speculation(const SpeculativeConfig& config)
    : method(read_method(config)), adaptive(config.adaptive.value_or(true)) {
  const auto need = [&](bool is_idle, std::string_view name, std::string_view methods) {
    if (!is_idle) return;
    fail("speculative_config.", name, " has no effect with the method ", kMethods.name_of(method),
         "; leave it out, or set speculative_config.method to ", methods);
  };
  need(method != DraftMethod::ngram && config.prompt_lookup_min, "prompt_lookup_min", "ngram");
  need(method != DraftMethod::ngram && config.prompt_lookup_max, "prompt_lookup_max", "ngram");
  need(method != DraftMethod::draft_model && !config.model.empty() && !config.method.empty(), "model", "draft_model");
  if (method == DraftMethod::none) {
    need(config.num_speculative_tokens || config.num_draft_tokens, "num_speculative_tokens",
         "ngram, mtp or draft_model");
    need(config.adaptive.has_value(), "adaptive", "ngram, mtp or draft_model");
    return;
  }
  if (method == DraftMethod::draft_model && config.model.empty())
    fail("the method draft_model needs a model; name a smaller one as speculative_config.model");
  tokens = method == DraftMethod::ngram ? 7 : 3;
  if (config.num_draft_tokens)
    tokens = check_range("speculative_num_draft_tokens", *config.num_draft_tokens, 2, kMostDraftTokens + 1) - 1;
  if (config.num_speculative_tokens) {
    if (config.num_draft_tokens && tokens != *config.num_speculative_tokens) {
      fail("speculative_num_draft_tokens is ", tokens + 1, ", but a draft is one chain of ",
           *config.num_speculative_tokens, " tokens and no tree; leave it out");
    }
    tokens =
        check_range("speculative_config.num_speculative_tokens", *config.num_speculative_tokens, 1, kMostDraftTokens);
  }
  most_match = check_range(
      "speculative_config.prompt_lookup_max",
      config.prompt_lookup_max.value_or(std::max(most_match, config.prompt_lookup_min.value_or(1))), 1, kLongestMatch);
  least_match = check_range("speculative_config.prompt_lookup_min (at most prompt_lookup_max)",
                            config.prompt_lookup_min.value_or(std::min(least_match, most_match)), 1, most_match);
}

SpeculativeConfig Speculation::spelled_out(SpeculativeConfig given) const {
  if (method == DraftMethod::none) return {};
  SpeculativeConfig config = {
      .method = std::string(kMethods.name_of(method)), .num_speculative_tokens = tokens, .adaptive = adaptive};
  if (method == DraftMethod::draft_model) config.model = std::move(given.model);
  if (method == DraftMethod::ngram) {
    config.prompt_lookup_min = least_match;
    config.prompt_lookup_max = most_match;
  }
  return config;
}

}  // namespace fulmen

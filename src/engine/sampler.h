#pragma once

#include <span>

#include "base/sizes.h"
#include "fulmen/request.h"

namespace fulmen {

void check_sampling(const SamplingParams& params, int64_t vocab_size);

/// A pure function of its arguments: the draw depends on params.seed and on how many tokens were generated.
/// `logits` are finite, and are overwritten. `banned` tokens are never drawn.
int32_t sample(std::span<float> logits, const SamplingParams& params, std::span<const int64_t> prompt,
               std::span<const int32_t> generated, std::span<const int64_t> banned);

class LogSoftmax {
 public:
  /// `logits` are finite.
  LogSoftmax(std::span<const float> logits, int64_t top_count);

  /// `logit` is the token's, as given to the constructor.
  [[nodiscard]] PositionLogprobs of(int32_t token, float logit) const {
    return {{log_probability(logit), token}, top_};
  }

 private:
  [[nodiscard]] float log_probability(float logit) const { return static_cast<float>(logit - log_total_); }

  double log_total_;
  std::vector<TokenLogprob> top_;
};

}  // namespace fulmen

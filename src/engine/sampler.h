#pragma once

#include <span>

#include "base/sizes.h"
#include "fulmen/executor.h"
#include "fulmen/request.h"

namespace fulmen {

void check_sampling(const SamplingParams& params, int64_t vocab_size);

struct Permitted {
  std::span<const uint8_t> mask = {};    ///< as a TokenConstraint returns it; it must allow a token
  std::span<const int64_t> banned = {};  ///< unless the mask allows no other
};

bool allows_any(std::span<const uint8_t> mask, int64_t vocab_size);

/// A pure function of its arguments: the draw depends on params.seed and on how many tokens were generated.
/// `logits` are finite, and are overwritten. `threads` may be null.
int32_t sample(std::span<float> logits, const SamplingParams& params, std::span<const int32_t> prompt,
               std::span<const int32_t> generated, const Permitted& permitted, Executor* threads);

/// Of the token, of the `top_count` likeliest, and of those `asked` for. `logits` are finite.
PositionLogprobs log_probabilities(std::span<const float> logits, int32_t token, int64_t top_count,
                                   std::span<const int32_t> asked);

}  // namespace fulmen

#pragma once

// A random drafter is never right, so these tests steer the reply towards its guesses, with a grammar.

#include <algorithm>
#include <memory>
#include <random>

#include "fulmen/engine.h"

namespace fulmen::test {

inline std::vector<uint8_t> only(int32_t token) {
  std::vector<uint8_t> mask(token / 8 + 1);
  mask.back() = 1 << token % 8;
  return mask;
}

/// Makes the reply these tokens.
inline TokenConstraint following(std::vector<int32_t> script) {
  return [script = std::move(script), done = std::size_t{0}](std::span<const int32_t> fresh) mutable {
    return only(script.at(done += fresh.size()));
  };
}

/// Submits a request that takes the drafter's latest guess three times in four. Without one, it draws from two tokens,
/// which soon repeat.
inline Engine::RequestId submit_steered(Engine& engine, Request request, unsigned seed) {
  const auto id = std::make_shared<Engine::RequestId>();
  request.return_draft_logits = engine.settings().speculative_config.method != "ngram";
  request.constraint = [&engine, id, random = std::mt19937(seed)](std::span<const int32_t> /*fresh*/) mutable {
    const Output& output = engine.output(*id);
    const int64_t position = output.prompt_tokens + std::ssize(output.output_ids);
    for (auto guess = output.draft_logits.rbegin(); guess != output.draft_logits.rend(); ++guess) {
      if (guess->length + guess->depth != position) continue;
      if (random() % 4 == 0) break;
      return only(static_cast<int32_t>(std::ranges::max_element(guess->logits) - guess->logits.begin()));
    }
    return only(static_cast<int32_t>(random() % 2));
  };
  return *id = engine.submit(std::move(request));
}

}  // namespace fulmen::test

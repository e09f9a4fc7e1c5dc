#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "backend/cpu/parts.h"
#include "formats/numbers.h"

namespace fulmen {
namespace {

constexpr double kGreedyBelow = 1e-6;

struct Candidate {
  float weight;
  int32_t token;
};

bool more_likely(const Candidate& a, const Candidate& b) {
  return a.weight > b.weight || (a.weight == b.weight && a.token < b.token);
}

double total_weight(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

/// The likeliest first. Every thread may be sampling, so this never holds the whole vocabulary for a few.
std::vector<Candidate> most_likely(std::span<const float> weights, int64_t count) {
  std::vector<Candidate> heap;
  for (int32_t token = 0; token < std::ssize(weights); ++token) {
    if (std::ssize(heap) == count) {
      if (weights[token] <= heap.front().weight) continue;
      std::ranges::pop_heap(heap, more_likely);
      heap.pop_back();
    }
    heap.push_back({weights[token], token});
    std::ranges::push_heap(heap, more_likely);
  }
  std::ranges::sort_heap(heap, more_likely);
  return heap;
}

/// The tokens from the likeliest down, as a running sum of their weights, which lie between 0 and 1. Sorting a whole
/// vocabulary would take longer than a GPU's step, so it sorts only the bin that an answer lies in.
class RankedWeights {
 public:
  explicit RankedWeights(std::span<const float> weights) : weights_(weights), sums_(bin_of(1) + 1) {
    for (const float weight : weights) sums_[bin_of(weight)] += weight;
  }

  [[nodiscard]] double total() const { return std::accumulate(sums_.rbegin(), sums_.rend(), 0.0); }

  /// The first token with which the sum reaches `wanted`, and that sum. It never has a weight of 0.
  [[nodiscard]] std::pair<int32_t, double> reach(double wanted) const {
    const auto last = std::ranges::find_if(sums_, [](double sum) { return sum > 0; }) - sums_.begin();
    int64_t bin = bin_of(1);
    double sum = 0;
    while (bin > last && sum + sums_[bin] < wanted) sum += sums_[bin--];
    std::vector<Candidate> candidates;
    for (int32_t token = 0; token < std::ssize(weights_); ++token) {
      if (bin_of(weights_[token]) == bin && weights_[token] > 0) candidates.push_back({weights_[token], token});
    }
    std::ranges::sort(candidates, more_likely);
    std::size_t count = 0;
    do {
      sum += candidates[count++].weight;
    } while (count < candidates.size() && sum < wanted);
    return {candidates[count - 1].token, sum};
  }

 private:
  /// 32 for each power of two.
  static int64_t bin_of(float weight) { return std::bit_cast<int32_t>(weight) >> 18; }

  std::span<const float> weights_;
  std::vector<double> sums_;
};

int32_t draw_from_nucleus(std::span<const float> weights, const SamplingParams& params, double share) {
  const RankedWeights ranked(weights);
  double mass = ranked.reach(params.top_p * ranked.total()).second;
  if (params.min_p > 0) {
    double above = 0;
    for (const float weight : weights) above += weight < params.min_p ? 0 : weight;
    mass = std::min(mass, above);
  }
  return ranked.reach(share * mass).first;
}

/// Keeps the fewest of the sorted candidates whose weight reaches `wanted`.
void keep_nucleus(std::vector<Candidate>& candidates, double wanted) {
  std::size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && sum < wanted;) sum += candidates[kept++].weight;
  candidates.resize(std::max<std::size_t>(kept, 1));
}

/// Where `share` of the weight is reached, among those of at least `least`. One of them has some.
int64_t find_share(int64_t count, const auto& weight_of, double least, double share) {
  const auto counted = [&](int64_t i) -> double { return weight_of(i) < least ? 0 : weight_of(i); };
  double remaining = 0;
  for (int64_t i = 0; i < count; ++i) remaining += counted(i);
  remaining *= share;
  int64_t found = 0;
  for (int64_t i = 0; i < count && remaining >= 0; ++i) {
    if (counted(i) > 0) found = i;
    remaining -= counted(i);
  }
  return found;
}

/// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

/// The same in every standard library, which std's distributions are not.
double uniform(uint64_t seed, uint64_t draw) {
  return static_cast<double>(mix(mix(seed) + (draw + 1) * 0x9E3779B97F4A7C15) >> 11) * 0x1p-53;
}

void apply_penalties(std::span<float> logits, const SamplingParams& params, std::span<const int32_t> prompt,
                     std::span<const int32_t> generated) {
  if (params.repetition_penalty != 1) {
    std::vector<uint8_t> seen(logits.size());
    for (const int32_t token : prompt) seen[token] = 1;
    for (const int32_t token : generated) seen[token] = 1;
    const auto penalty = static_cast<float>(params.repetition_penalty);
    for (std::size_t token = 0; token < logits.size(); ++token) {
      if (seen[token] != 0) logits[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
    }
  }
  if (params.frequency_penalty != 0 || params.presence_penalty != 0) {
    std::map<int32_t, int> counts;
    for (const int32_t token : generated) ++counts[token];
    for (const auto& [token, count] : counts) {
      logits[token] -= static_cast<float>(count * params.frequency_penalty + params.presence_penalty);
    }
  }
}

void apply_mask(std::span<float> logits, std::span<const uint8_t> mask) {
  const std::size_t covered = std::min(logits.size(), 8 * mask.size());
  for (std::size_t first = 0; first < covered; first += 8) {
    const unsigned bits = mask[first / 8];
    for (std::size_t i = 0; bits != 0xFF && i < std::min<std::size_t>(8, covered - first); ++i) {
      if ((bits >> i & 1) == 0) logits[first + i] = -kInfinity;
    }
  }
  std::ranges::fill(logits.subspan(covered), -kInfinity);
}

void apply_bans(std::span<float> logits, const Permitted& permitted) {
  const auto is_left = [&](const float& logit) {
    return logit > -kInfinity && std::ranges::count(permitted.banned, &logit - logits.data()) == 0;
  };
  if (permitted.banned.empty() || (!permitted.mask.empty() && std::ranges::none_of(logits, is_left))) return;
  for (const int64_t token : permitted.banned) {
    if (token < std::ssize(logits)) logits[token] = -kInfinity;
  }
}

}  // namespace

bool allows_any(std::span<const uint8_t> mask, int64_t vocab_size) {
  const auto first = std::ranges::find_if(mask, [](uint8_t bits) { return bits != 0; });
  return mask.empty() || (first != mask.end() && 8 * (first - mask.begin()) + std::countr_zero(*first) < vocab_size);
}

void check_sampling(const SamplingParams& params, int64_t vocab_size) {
  check_range("max_new_tokens", params.max_new_tokens, 0, kMaxIndex);
  check_range("min_new_tokens", params.min_new_tokens, 0, params.max_new_tokens);
  check_number("temperature", params.temperature, 0, 1e6);
  if (!(params.top_p > 0 && params.top_p <= 1)) fail("top_p is ", params.top_p, "; it must be above 0 and at most 1");
  if (params.top_k < 1 && params.top_k != -1) fail("top_k is ", params.top_k, "; it must be at least 1, or -1 for all");
  check_number("min_p", params.min_p, 0, 1);
  check_number("frequency_penalty", params.frequency_penalty, -2, 2);
  check_number("presence_penalty", params.presence_penalty, -2, 2);
  check_number("repetition_penalty", params.repetition_penalty, 1e-3, 2);
  check_range("the length of stop_token_ids", std::ssize(params.stop_token_ids), 0, vocab_size);
  for (const int64_t token : params.stop_token_ids) check_range("an entry of stop_token_ids", token, 0, vocab_size - 1);
  for (const auto& [token, bias] : params.logit_bias) {
    check_range("a token of logit_bias", token, 0, vocab_size - 1);
    check_number("a value of logit_bias", bias, -100, 100);
  }
}

int32_t sample(std::span<float> logits, const SamplingParams& params, std::span<const int32_t> prompt,
               std::span<const int32_t> generated, const Permitted& permitted, Executor* threads) {
  apply_penalties(logits, params, prompt, generated);
  for (const auto& [token, bias] : params.logit_bias) logits[token] += static_cast<float>(bias);
  if (!permitted.mask.empty()) apply_mask(logits, permitted.mask);
  apply_bans(logits, permitted);
  const auto best = std::max_element(logits.begin(), logits.end());
  if (params.temperature < kGreedyBelow || std::isinf(*best)) return static_cast<int32_t>(best - logits.begin());

  const float peak = *best;
  const auto inverse = static_cast<float>(1 / params.temperature);
  const std::span<float> weights = logits;
  const auto weigh = [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) weights[i] = std::exp((logits[i] - peak) * inverse);
  };
  if (threads == nullptr) {
    weigh(0, std::ssize(weights));
  } else {
    for_each_part(*threads, std::ssize(weights), 4, weigh);
  }
  const double share = uniform(params.seed.value_or(0), generated.size());
  if (params.top_k < 0 && params.top_p == 1) {
    return static_cast<int32_t>(find_share(
        std::ssize(weights), [&](int64_t i) { return weights[i]; }, params.min_p, share));
  }
  if (params.top_k < 0) return draw_from_nucleus(weights, params, share);
  std::vector<Candidate> candidates = most_likely(weights, params.top_k);
  if (params.top_p < 1) keep_nucleus(candidates, params.top_p * total_weight(candidates));
  const auto weight_of = [&](int64_t i) { return candidates[i].weight; };
  return candidates[find_share(std::ssize(candidates), weight_of, params.min_p, share)].token;
}

PositionLogprobs log_probabilities(std::span<const float> logits, int32_t token, int64_t top_count,
                                   std::span<const int32_t> asked) {
  const float peak = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - peak);
  const double log_total = peak + std::log(total);
  const auto of = [&](int32_t id) { return TokenLogprob{static_cast<float>(logits[id] - log_total), id}; };
  PositionLogprobs result = {of(token)};
  for (const int32_t id : asked) result.asked.push_back(of(id));
  if (top_count == 0) return result;
  for (const Candidate& candidate : most_likely(logits, top_count)) result.top.push_back(of(candidate.token));
  return result;
}

}  // namespace fulmen

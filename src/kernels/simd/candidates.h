#pragma once

// Passes over a candidate list. None branches on the data, so no order of scores is slow.

namespace fulmen::FULMEN_PATH {

FULMEN_INLINE int64_t append_lanes(const Candidates& to, int64_t size, F32 low, F32 high, I32 position,
                                   unsigned lanes) {
  store_lanes(to.low + size, low, lanes);
  store_lanes(to.high + size, high, lanes);
  store_lanes(to.position + size, position, lanes);
  return size + std::popcount(lanes);
}

inline void admit(Candidates& to, const float* low, const float* high, const int32_t* position, int count,
                  float threshold) {
  const Candidates list = to;
  int64_t size = list.size;
  for (int i = 0; i < count; i += kLanes) {
    const auto upper = load<F32>(high + i);
    const unsigned lanes = ~lanes_at_least(splat<F32>(threshold), upper) & first_lanes(count - i);
    size = append_lanes(list, size, max(load<F32>(low + i), splat<F32>(-kInfinity)), min(upper, splat<F32>(kInfinity)),
                        load<I32>(position + i), lanes);
  }
  to.size = size;
}

inline void drop_below(Candidates& candidates, float threshold) {
  const Candidates list = candidates;
  int64_t size = 0;
  for (int64_t i = 0; i < list.size; i += kLanes) {
    const auto high = load<F32>(list.high + i);
    const unsigned lanes = lanes_at_least(high, splat<F32>(threshold)) & first_lanes(list.size - i);
    size = append_lanes(list, size, load<F32>(list.low + i), high, load<I32>(list.position + i), lanes);
  }
  candidates.size = size;
}

inline int64_t count_at_least(const float* values, int64_t count, float bound) {
  const auto bounds = splat<F32>(bound);
  int64_t total = 0;
  int64_t i = 0;
  for (; i + int64_t{4} * kLanes <= count; i += int64_t{4} * kLanes) {
    FULMEN_UNROLL for (int64_t v = 0; v < 4; ++v) {
      total += std::popcount(lanes_at_least(load<F32>(values + i + v * kLanes), bounds));
    }
  }
  for (; i < count; i += kLanes) {
    total += std::popcount(lanes_at_least(load<F32>(values + i), bounds) & first_lanes(count - i));
  }
  return total;
}

inline float smallest_at_least(const float* values, int64_t count, float bound) {
  const auto none = splat<F32>(kInfinity);
  F32 smallest = none;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto vector = load<F32>(values + i);
    smallest = min(smallest, vector >= bound ? vector : none);
  }
  float result = -max_lane(-smallest);
  for (; i < count; ++i) result = values[i] >= bound ? std::min(result, values[i]) : result;
  return result;
}

/// Bisects the floats, which are ordered like sign-and-magnitude integers: at most 32 passes.
inline float ranked_value(const float* values, int64_t count, int64_t rank, int64_t slack) {
  int64_t enough = -int64_t{kInfinityBits};  // at least `rank` values reach this one
  int64_t too_high = int64_t{kInfinityBits} + 1;
  float bound = -kInfinity;
  while (too_high - enough > 1) {
    const int64_t middle = enough + (too_high - enough) / 2;
    const float trial =
        std::copysign(std::bit_cast<float>(static_cast<int32_t>(std::abs(middle))), middle < 0 ? -1.F : 1.F);
    const int64_t reached = count_at_least(values, count, trial);
    if (reached < rank) {
      too_high = middle;
      continue;
    }
    enough = middle;
    bound = trial;
    if (reached <= rank + slack) break;
  }
  return smallest_at_least(values, count, bound);
}

}  // namespace fulmen::FULMEN_PATH

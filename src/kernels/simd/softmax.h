#pragma once

// The running softmax of attention.

#include "kernels/simd/activation.h"

namespace fulmen::FULMEN_PATH {

/// Turns a query's logits into weights, and rescales its sums if the peak rose. `padded` is whole blocks of keys.
FULMEN_INLINE void update_softmax(const AttentionState& state, int64_t query, float* weights, int visible, int padded) {
  if (visible < padded) std::fill(weights + visible, weights + padded, -kInfinity);
  auto largest = load<F32>(weights);
  for (const float* block = weights; block != weights + padded; block += kAttentionKeys) {
    auto own = load<F32>(block);
    FULMEN_UNROLL for (int i = kLanes; i < kAttentionKeys; i += kLanes) own = max(own, load<F32>(block + i));
    largest = block == weights ? own : max(largest, own);
  }
  float peak = state.peak[query];
  if (lanes_at_least(splat<F32>(peak), largest) != kAllLanes) {
    const float raised = std::max(peak, max_lane(largest));
    const F32 correction = exponential(splat<F32>(peak - raised));
    float* sums = state.sums + query * state.value_stride;
    for (int i = 0; i < state.value_dim; i += kLanes) store(sums + i, load<F32>(sums + i) * correction);
    state.mass[query] *= correction[0];
    state.peak[query] = peak = raised;
  }
  F32 mass = {};
  for (float* block = weights; block != weights + padded; block += kAttentionKeys) {
    FULMEN_UNROLL for (int i = 0; i < kAttentionKeys; i += kLanes) {
      const F32 weight = exponential(load<F32>(block + i) - peak);
      store(block + i, weight);
      mass += weight;
    }
  }
  state.mass[query] += sum_lanes(mass);
}

FULMEN_INLINE void update_softmax(const AttentionState& state, int64_t query) {
  update_softmax(state, query, state.weights + query * kAttentionKeys, state.visible[query], kAttentionKeys);
}

/// The end of the run of queries from `query` that see as many keys as it does. A query stops at its own last key:
/// past it, even a weight of zero would let in a NaN or an infinity.
FULMEN_INLINE int64_t end_of_run(const AttentionState& state, int64_t query) {
  int64_t end = query + 1;
  while (end < state.count && state.visible[end] == state.visible[query]) ++end;
  return end;
}

}  // namespace fulmen::FULMEN_PATH

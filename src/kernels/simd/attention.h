#pragma once

// One block of online softmax. Keys are transposed into the lanes, so both products are broadcast tiles whose sums
// run in a fixed order however many queries share the block.

#include "kernels/simd/activation.h"
#include "kernels/simd/decoders.h"

namespace fulmen::FULMEN_PATH {

/// panel[d, key] = the key's element d.
template <bool Bf16>
void pack_attention_keys(const KvBlock& block, int64_t key_dim, float* panel) {
  constexpr int64_t kPerWord = Bf16 ? 2 : 1;
  const int64_t row_bytes = key_dim * 4 / kPerWord;
  for (int64_t key = 0; key < kAttentionKeys; key += kLanes) {
    for (int64_t offset = 0; offset < row_bytes; offset += kVectorBytes) {
      U32 words[kLanes];
      load_transposed(&block.keys[key], offset, row_bytes, words);
      float* target = panel + offset / 4 * kPerWord * kAttentionKeys + key;
      FULMEN_UNROLL for (int64_t j = 0; j < kLanes; ++j) {
        if constexpr (Bf16) {
          store(target + 2 * j * kAttentionKeys, words[j] << 16);
          store(target + (2 * j + 1) * kAttentionKeys, words[j] & 0xFFFF0000U);
        } else {
          store(target + j * kAttentionKeys, words[j]);
        }
      }
    }
  }
}

struct LogitTiles {
  const AttentionState& state;

  template <int Rows>
  void tile(int64_t row) const {
    for (int64_t key = 0; key < kAttentionKeys; key += int64_t{kTileVectors} * kLanes) {
      F32 logits[Rows][kTileVectors];
      clear_tile(logits);
      broadcast_tile<FloatDot>(logits, state.queries + row * state.key_dim, state.key_dim, state.panel + key,
                               kAttentionKeys, state.key_dim);
      float* corner = state.weights + row * kAttentionKeys + key;
      FULMEN_UNROLL for (int64_t r = 0; r < Rows; ++r) {
        FULMEN_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
          store(corner + r * kAttentionKeys + v * kLanes, logits[r][v]);
        }
      }
    }
  }
};

/// Turns a query's logits into weights, and rescales its sums if the peak rose.
FULMEN_INLINE void update_softmax(const AttentionState& state, int64_t query) {
  float* weights = state.weights + query * kAttentionKeys;
  const int visible = state.visible[query];
  if (visible < kAttentionKeys) std::fill(weights + visible, weights + kAttentionKeys, -kInfinity);
  auto largest = load<F32>(weights);
  FULMEN_UNROLL for (int i = kLanes; i < kAttentionKeys; i += kLanes) largest = max(largest, load<F32>(weights + i));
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
  FULMEN_UNROLL for (int i = 0; i < kAttentionKeys; i += kLanes) {
    const F32 weight = exponential(load<F32>(weights + i) - peak);
    store(weights + i, weight);
    mass += weight;
  }
  state.mass[query] += sum_lanes(mass);
}

template <class Elements>
void attend_block(AttentionState& state, const KvBlock& block, const KvBlock& next) {
  pack_attention_keys<Elements::kBytes == 2>(block, state.key_dim, state.panel);
  const LogitTiles logits = {state};
  for_each_tile<kTileRows>(logits, 0, state.count);
  for (int query = 0; query < state.count; ++query) update_softmax(state, query);

  // Values go a strip at a time, which stays in L1 while every query passes over it.
  constexpr int64_t kStrip = 64;
  for (int64_t first = 0; first < state.value_dim; first += kStrip) {
    const int64_t width = std::min(kStrip, state.value_dim - first);
    const int64_t padded = round_up(width, kLanes);
    const int64_t offset = first * Elements::kBytes;
    float* const panel = state.panel;
    if (width == kStrip) {
      for (int64_t key = 0, count = block.count, ahead = next.count; key < count; ++key) {
        decode_elements<Elements>(block.values[key] + offset, kStrip, panel + key * kStrip);
        if (key >= ahead) continue;
        prefetch_row(next.keys[key] + offset, kStrip * Elements::kBytes);
        prefetch_row(next.values[key] + offset, kStrip * Elements::kBytes);
      }
    } else {
      for (int64_t key = 0; key < block.count; ++key) {
        decode_elements<Elements>(block.values[key] + offset, width, panel + key * padded);
      }
    }
    // A query stops at its own last key: past it, even a weight of zero would let in a NaN or an infinity.
    for (int64_t query = 0, end = 0; query < state.count; query = end) {
      const int64_t visible = state.visible[query];
      while (end < state.count && state.visible[end] == visible) ++end;
      const Accumulation sums = {
          state.sums + first, state.value_stride, state.weights, kAttentionKeys, state.panel, padded, visible, padded};
      for_each_tile<kTileRows>(sums, query, end);
    }
  }
}

inline void attend(AttentionState& state, const KvBlock& block, const KvBlock& next) {
  if (block.dtype == KvDtype::bf16) {
    attend_block<Bf16Elements>(state, block, next);
  } else {
    attend_block<Fp32Elements>(state, block, next);
  }
}

}  // namespace fulmen::FULMEN_PATH

#pragma once

// One block of attention with both products in bf16. Logits, the softmax and the sums stay in float32.

#include "kernels/simd/attention_gathered.h"
#include "kernels/simd/attention_rows.h"
#include "kernels/simd/bf16_dot.h"

namespace fulmen::FULMEN_PATH {

/// The values that one tile sums.
inline constexpr int64_t kNarrowStrip = int64_t{kTileVectors} * kLanes;
static_assert(kNarrowAttentionStep % kNarrowStrip == 0 && kTileVectors % 2 == 0);

/// Writes a row's first `count` elements, which are in fp8, as bf16.
template <class Rows>
FULMEN_INLINE void narrow_codes(const KvBlock& block, int64_t key, const std::byte* codes, int64_t count,
                                std::byte* target) {
  for (int64_t d = 0; d < count; d += int64_t{2} * kLanes) {
    const float factor = Rows::factor(block, key, d);
    store(target + 2 * d, narrow(Rows::read(codes + d) * factor, Rows::read(codes + d + kLanes) * factor));
  }
}

/// Decodes an fp8 block into the state's bf16 rows, and prefetches the next.
template <class Rows>
KvBlock narrow_block(const AttentionState& state, const KvBlock& block, const KvBlock& next) {
  constexpr bool kSplit = !std::is_same_v<Rows, Fp8Rows>;
  const int64_t codes = kSplit ? block.format.width - block.format.rope_dim : state.key_dim;
  const int64_t rope_offset = std::is_same_v<Rows, MlaRows> ? block.format.mla().rope_offset() : codes;
  const int64_t rope_bytes = 2 * (state.key_dim - codes);
  KvBlock narrowed = {{KvDtype::bf16, 0, 0}, block.count, {}, {}, {}};
  for (int64_t key = 0; key < block.count; ++key) {
    std::byte* row = state.narrow_rows + key * 2 * (state.key_dim + state.value_dim);
    const bool value_in_key = block.values[key] == block.keys[key] && state.value_dim <= state.key_dim;
    std::byte* value = value_in_key ? row : row + int64_t{2} * state.key_dim;
    if (key < next.count) {
      prefetch_row(next.keys[key], rope_offset + rope_bytes);
      if (!value_in_key) prefetch_row(next.values[key], state.value_dim);
      if constexpr (std::is_same_v<Rows, V4Rows>) prefetch_row(next.scales[key], 1);
    }
    narrow_codes<Rows>(block, key, block.keys[key], codes, row);
    std::memcpy(row + 2 * codes, block.keys[key] + rope_offset, rope_bytes);
    if (!value_in_key) narrow_codes<Rows>(block, key, block.values[key], state.value_dim, value);
    narrowed.keys[key] = row;
    narrowed.values[key] = value;
  }
  std::fill(narrowed.keys.begin() + block.count, narrowed.keys.end(), narrowed.keys[block.count - 1]);
  return narrowed;
}

struct NarrowLogitTiles {
  const AttentionState& state;

  template <int Rows>
  void tile(int64_t row) const {
    const int64_t words = state.key_dim / 2;
    const auto* queries = reinterpret_cast<const uint32_t*>(state.queries) + row * words;
    for (int64_t key = 0; key < kAttentionKeys; key += int64_t{kTileVectors} * kLanes) {
      F32 logits[Rows][kTileVectors];
      clear_tile(logits);
      broadcast_tile<Bf16Dot, 2>(logits, queries, words, reinterpret_cast<const uint32_t*>(state.panel) + key,
                                 kAttentionKeys, words);
      FULMEN_UNROLL for (auto& tile_row : logits) {
        FULMEN_UNROLL for (F32& logit : tile_row) logit *= state.logit_scale;
      }
      store_tile(logits, state.weights + row * kAttentionKeys + key, kAttentionKeys);
    }
  }
};

/// A strip of two keys' values, each element beside its like. Without `both`, the second's are zero.
FULMEN_INLINE void pair_values(const KvBlock& block, int64_t pair, bool both, int64_t first,
                               U32 (&pairs)[kTileVectors]) {
  FULMEN_UNROLL for (int64_t v = 0; v < kTileVectors; v += 2) {
    const int64_t offset = 2 * (first + v * kLanes);
    U16 halves[2];
    interleave(load<U16>(block.values[2 * pair] + offset),
               both ? load<U16>(block.values[2 * pair + 1] + offset) : U16{}, halves,
               std::make_index_sequence<kVectorElements>());
    pairs[v] = as<U32>(halves[0]);
    pairs[v + 1] = as<U32>(halves[1]);
  }
}

FULMEN_INLINE void prefetch_pair(const KvBlock& next, int64_t pair, int64_t first) {
  FULMEN_UNROLL for (int64_t i = 0; i < 2; ++i) {
    if (2 * pair + i >= next.count) return;
    prefetch_row(next.keys[2 * pair + i] + 2 * first, 2 * kNarrowStrip);
    prefetch_row(next.values[2 * pair + i] + 2 * first, 2 * kNarrowStrip);
  }
}

/// Adds a strip of the first `visible` values: from the panel, or if Direct straight from the cache, in the same order.
template <bool Direct>
struct NarrowValueTiles {
  const AttentionState& state;
  const KvBlock& block;
  const KvBlock& next;
  int64_t first;
  int64_t visible;

  template <int Rows>
  FULMEN_INLINE void add_pair(F32 (&sums)[Rows][kTileVectors], const uint32_t* weights, int64_t pair, bool both) const {
    U32 pairs[kTileVectors];
    pair_values(block, pair, both, first, pairs);
    FULMEN_UNROLL for (int64_t r = 0; r < Rows; ++r) {
      const auto weight = splat<U32>(load<uint32_t>(weights + r * kAttentionKeys + pair));
      FULMEN_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = dot_bf16(sums[r][v], pairs[v], weight);
    }
  }

  template <int Rows>
  void tile(int64_t row) const {
    const auto* weights = reinterpret_cast<const uint32_t*>(state.weights) + row * kAttentionKeys;
    float* corner = state.sums + row * state.value_stride + first;
    F32 sums[Rows][kTileVectors];
    load_tile(sums, corner, state.value_stride);
    if constexpr (Direct) {
      for (int64_t pair = 0; pair < visible / 2; ++pair) {
        prefetch_pair(next, pair, first);
        add_pair(sums, weights, pair, true);
      }
    } else {
      broadcast_tile<Bf16Dot>(sums, weights, kAttentionKeys, reinterpret_cast<const uint32_t*>(state.panel),
                              kNarrowStrip, visible / 2);
    }
    if (visible % 2 != 0) add_pair(sums, weights, visible / 2, false);
    store_tile(sums, corner, state.value_stride);
  }
};

/// For attend_gathered. Where the count of keys is odd, the last is repeated with a weight of zero.
struct NarrowProducts {
  using Dot = Bf16Dot;
  static constexpr int kKeysInStep = 2;

  static const uint32_t* queries(const AttentionState& state) {
    return reinterpret_cast<const uint32_t*>(state.queries);
  }
  FULMEN_INLINE static F32x4 scaled(F32x4 dots, const AttentionState& state) { return dots * state.logit_scale; }
  FULMEN_INLINE static void pack_weights(float* weights, int64_t count) {
    for (int64_t i = 0; i < count / 2; i += kLanes) {
      store(weights + i, narrow(load<F32>(weights + 2 * i), load<F32>(weights + 2 * i + kLanes)));
    }
  }
  FULMEN_INLINE static U32 read_values(const std::byte* const* rows, int64_t offset, int part) {
    U16 halves[2];
    interleave(load<U16>(rows[0] + offset), load<U16>(rows[1] + offset), halves,
               std::make_index_sequence<kVectorElements>());
    return as<U32>(halves[part]);
  }
  FULMEN_INLINE static void put_in_order(F32 (&/*sums*/)[2]) {}
};

inline void attend_narrow_rows(AttentionState& state, const KvBlock& block, const KvBlock& next) {
  pack_key_words</*Widen=*/false>(block, 0, int64_t{2} * state.key_dim, state.panel);
  const NarrowLogitTiles logits = {state};
  for_each_tile<kTileRows>(logits, 0, state.count);
  for (int64_t query = 0; query < state.count; ++query) {
    update_softmax(state, query);
    NarrowProducts::pack_weights(state.weights + query * kAttentionKeys, kAttentionKeys);
  }
  // The strips prefetch as much of each key as there is of a value.
  for (int key = 0; state.key_dim > state.value_dim && key < next.count; ++key) {
    prefetch_row(next.keys[key] + int64_t{2} * state.value_dim, int64_t{2} * (state.key_dim - state.value_dim));
  }
  const bool direct = state.count <= kFewQueries;
  for (int64_t first = 0; first < state.value_dim; first += kNarrowStrip) {
    for (int64_t pair = 0; !direct && pair < block.count / 2; ++pair) {
      prefetch_pair(next, pair, first);
      U32 pairs[kTileVectors];
      pair_values(block, pair, true, first, pairs);
      FULMEN_UNROLL for (int64_t v = 0; v < kTileVectors; ++v)
          store(state.panel + pair * kNarrowStrip + v * kLanes, pairs[v]);
    }
    for (int64_t query = 0, end = 0; query < state.count; query = end) {
      end = end_of_run(state, query);
      if (direct) {
        const NarrowValueTiles<true> sums = {state, block, next, first, state.visible[query]};
        for_each_tile<kFewQueries>(sums, query, end);
      } else {
        const NarrowValueTiles<false> sums = {state, block, next, first, state.visible[query]};
        for_each_tile<kTileRows>(sums, query, end);
      }
    }
  }
}

inline void attend_bf16(AttentionState& state, const KvBlock& block, const KvBlock& next) {
  static constexpr KvBlock kNone = {};
  switch (block.format.dtype) {
    case KvDtype::fp8: attend_narrow_rows(state, narrow_block<Fp8Rows>(state, block, next), kNone); break;
    case KvDtype::fp8_ds_mla: attend_narrow_rows(state, narrow_block<MlaRows>(state, block, next), kNone); break;
    case KvDtype::fp8_ds_v4: attend_narrow_rows(state, narrow_block<V4Rows>(state, block, next), kNone); break;
    default: attend_narrow_rows(state, block, next);
  }
}

inline constexpr AttentionOps kBf16Attention = {attend_bf16, attend_gathered<NarrowProducts>};

}  // namespace fulmen::FULMEN_PATH

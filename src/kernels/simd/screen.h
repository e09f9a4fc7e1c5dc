#pragma once

// What all screens share: packing a query with its error bound, and bracketing a panel's scores.
// docs/kernels.md derives the bound. A screen is a struct that gives its type's few facts.

#include "kernels/simd/tile.h"

namespace fulmen::FULMEN_PATH {

/// Dimensions come in blocks of this many.
inline constexpr int kBlock = 32;
/// Covers the rounding of the bound's own arithmetic, for up to kMaxDim terms.
inline constexpr float kSlack = 1.01F;
/// Added to every key's norm. It covers whatever underflowed on the way to a score.
inline constexpr float kNormFloor = 0x1p-50F;

template <class Type>
inline constexpr int kStepsPerBlock = kBlock / Type::kPerWord;

/// Rounds to the nearest integer, below 2^22.
FULMEN_INLINE F32 round_small(F32 value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

/// The exponent e with 2^e <= value < 2^(e+1); -127 for zero and subnormals.
FULMEN_INLINE int floor_log2(float value) { return (magnitude_bits(value) >> 23) - 127; }

/// Stores a block's integers in the order in which key words unpack: of every 2 * PerWord, the even ones first.
template <class Integer>
FULMEN_INLINE void store_interleaved(const float* block, std::byte* target) {
  constexpr int kPerWord = 4 / sizeof(Integer);
  using Integers [[gnu::vector_size(16 * sizeof(Integer))]] = Integer;
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = int32_t;
  for (int64_t half = 0; half < kBlock; half += 16) {
    Floats floats;
    std::memcpy(&floats, block + half, sizeof(floats));
    Integers v = __builtin_convertvector(__builtin_convertvector(floats, Words), Integers);
    if constexpr (kPerWord == 2) {
      v = __builtin_shufflevector(v, v, 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
    } else {
      v = __builtin_shufflevector(v, v, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    }
    std::memcpy(target + half * sizeof(Integer), &v, sizeof(v));
  }
}

struct PackedHead {
  float norm;     ///< of the scaled head
  float residue;  ///< the norm of what rounding took from it
};

template <class Type>
PackedHead pack_head(const float* head, float factor, int64_t index, PackedQuery& packed) {
  const int blocks = packed.dim / kBlock;
  F32 squares = {};
  F32 lost = {};
  int first_used = blocks;
  int end_used = 0;
  for (int block = 0; block < blocks; ++block) {
    alignas(kCacheLine) float kept[kBlock];
    unsigned zero_lanes = kAllLanes;
    FULMEN_UNROLL for (int64_t i = 0; i < kBlock; i += kLanes) {
      const F32 scaled = load<F32>(head + int64_t{block} * kBlock + i) * factor;
      const F32 rounded = Type::kInteger ? round_small(scaled) : scaled;
      squares = fma(scaled, scaled, squares);
      lost = fma(scaled - rounded, scaled - rounded, lost);
      zero_lanes &= lanes_at_least(F32{}, magnitude(rounded));
      store(kept + i, rounded);
    }
    if (zero_lanes != kAllLanes) {
      first_used = std::min(first_used, block);
      end_used = block + 1;
    }
    const int64_t slot = index * blocks + block;
    Type::store_query_block(kept, packed.values + slot * kStepsPerBlock<Type> * 4, packed.offsets[slot]);
  }
  packed.spans[2 * index] = first_used;
  packed.spans[2 * index + 1] = end_used;
  Type::finish_offsets(packed.offsets + index * blocks, blocks);
  return {std::sqrt(sum_lanes(squares)), std::sqrt(sum_lanes(lost))};
}

template <class Type>
bool pack_query(const QueryRow& query, PackedQuery& packed) {
  packed.heads = query.heads;
  packed.dim = query.dim;
  packed.relu = query.relu;
  double weighted_norm = 0;
  double weighted_residue = 0;
  for (int64_t h = 0; h < query.heads; ++h) {
    const float* head = query.values + h * query.dim;
    const float factor = power_of_two(std::clamp(Type::query_exponent(head, query.dim, query.largest[h]), -126, 126));
    const PackedHead packed_head = pack_head<Type>(head, factor, h, packed);
    const double weight = query.largest[h] == 0 ? 0.0 : query.weights[h] * query.unit / factor;
    packed.weights[h] = static_cast<float>(weight);
    weighted_norm += std::abs(weight) * packed_head.norm;
    weighted_residue += std::abs(weight) * packed_head.residue;
  }
  // Roundings on the way: the dot product's, one per head, and a few for conversions, the scale and the bracket.
  const double roundings = (Type::kRoundingsPerDimension * query.dim + query.heads + 8) * 0x1p-24;
  packed.residue_gain = static_cast<float>(weighted_norm * kSlack);
  packed.norm_gain = static_cast<float>((weighted_residue + roundings * (weighted_norm + weighted_residue)) * kSlack);
  // Past this, so many scores are too close to call that the float screen is faster.
  return weighted_residue <= weighted_norm * 0x1p-11;
}

/// Adds each head's weighted dot products to `scores`.
template <class Type>
struct PanelScoring {
  const PackedQuery& query;
  const KeyPanel& panel;
  const KeyRows* next;
  float* scores;

  template <int Heads>
  FULMEN_INLINE void prefetch_share(int64_t head) const {
    const int64_t share = ceil_div(kPanelKeys, query.heads);
    const int64_t end = std::min<int64_t>((head + Heads) * share, kPanelKeys);
    for (int64_t key = head * share; key < end; ++key) prefetch_row(next->values[key], next->bytes.values);
    if (head < 4) {
      for (int64_t key = 0; key < kPanelKeys; key += 8) __builtin_prefetch(next->scales[key], 0, 2);
    }
  }

  template <int Heads>
  void tile(int64_t head) const {
    int first_block = query.dim / kBlock;
    int end_block = 0;
    for (int64_t h = head; h < head + Heads; ++h) {
      first_block = std::min(first_block, query.spans[2 * h]);
      end_block = std::max(end_block, query.spans[2 * h + 1]);
    }
    if (next != nullptr) prefetch_share<Heads>(head);
    if (first_block >= end_block) return;
    const auto floor = splat<F32>(query.relu ? 0.0F : -kInfinity);
    for (int64_t key = 0; key < kPanelKeys; key += int64_t{kTileVectors} * kLanes) {
      F32 dots[Heads][kTileVectors];
      Type::dots(query, head, panel, key, first_block, end_block, dots);
      FULMEN_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
        F32 sum = load<F32>(scores + key + v * kLanes);
        FULMEN_UNROLL for (int h = 0; h < Heads; ++h) {
          sum = fma(max(floor, dots[h][v]), splat<F32>(query.weights[head + h]), sum);
        }
        store(scores + key + v * kLanes, sum);
      }
    }
  }
};

/// Runs a tile of heads against a tile of keys over some blocks of dimensions.
template <class Type, int Heads>
FULMEN_INLINE void add_blocks(typename Type::Sum (&sums)[Heads][kTileVectors], const PackedQuery& query, int64_t head,
                              const KeyPanel& panel, int64_t key, int64_t first_block, int64_t end_block) {
  using Word = typename Type::Word;
  const int64_t words = query.dim / Type::kPerWord;
  const int64_t first = first_block * kStepsPerBlock<Type>;
  broadcast_tile<Type>(sums, reinterpret_cast<const Word*>(query.values) + head * words + first, words,
                       reinterpret_cast<const Word*>(panel.values) + first * kPanelKeys + key, kPanelKeys,
                       (end_block - first_block) * kStepsPerBlock<Type>);
}

template <class Type>
void bracket(const PackedQuery& query, const KeyPanel& panel, const KeyRows* next, float* low, float* high) {
  alignas(kCacheLine) float scores[kPanelKeys] = {};
  const PanelScoring<Type> job = {query, panel, next, scores};
  for_each_tile<Type::kHeadsPerTile>(job, 0, query.heads);
  for (int key = 0; key < kPanelKeys; key += kLanes) {
    const F32 score = load<F32>(scores + key) * load<F32>(&panel.scale[key]);
    F32 error = load<F32>(&panel.residue[key]) * query.residue_gain + load<F32>(&panel.norm[key]) * query.norm_gain;
    error += (magnitude(score) + error) * 0.0F;  // turns an overflow into NaN
    store(low + key, score - error);
    store(high + key, score + error);
  }
}

/// Fills in kLanes keys' entries. Lanes that are set in `unfit` get a NaN norm; returns how many those are.
FULMEN_INLINE int describe_keys(KeyPanel& panel, int64_t key, F32 scale, F32 residue, F32 norm, I32 unfit = I32{}) {
  store(&panel.scale[key], scale);
  store(&panel.residue[key], scale * residue);
  store(&panel.norm[key], as<I32>(scale * norm + kNormFloor) | unfit);
  return std::popcount(~lanes_at_least(as<F32>(unfit), F32{}) & kAllLanes);
}

/// Word `step` of the panel's keys from `key` on.
FULMEN_INLINE std::byte* panel_word(const KeyPanel& panel, int64_t step, int64_t key) {
  return panel.values + (step * kPanelKeys + key) * 4;
}

template <class Type>
inline constexpr Screen kScreen = {pack_query<Type>, Type::pack_keys, bracket<Type>};

}  // namespace fulmen::FULMEN_PATH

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
  uint64_t used = 0;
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
    if (zero_lanes != kAllLanes) used |= uint64_t{1} << std::min(block, 63);
    const int64_t slot = index * blocks + block;
    Type::store_query_block(kept, packed.values + slot * kStepsPerBlock<Type> * 4, packed.offsets[slot]);
  }
  packed.used_blocks[index] = used;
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
  PackedHead widest = {};
  for (int64_t h = 0; h < query.heads; ++h) {
    const float* head = query.values + h * query.dim;
    const float factor = power_of_two(std::clamp(Type::query_exponent(head, query.dim, query.largest[h]), -126, 126));
    const PackedHead packed_head = pack_head<Type>(head, factor, h, packed);
    const double weight = query.largest[h] == 0 ? 0.0 : query.weights[h] * query.unit / factor;
    packed.weights[h] = static_cast<float>(weight);
    widest = {std::max(widest.norm, packed_head.norm), std::max(widest.residue, packed_head.residue)};
    weighted_norm += std::abs(weight) * packed_head.norm;
    weighted_residue += std::abs(weight) * packed_head.residue;
  }
  // Roundings on the way: the dot product's, one per head, and a few for conversions, the scale and the bracket.
  const double roundings = (Type::kRoundingsPerDimension * query.dim + query.heads + 8) * 0x1p-24;
  packed.residue_gain = static_cast<float>(weighted_norm * kSlack);
  packed.norm_gain = static_cast<float>((weighted_residue + roundings * (weighted_norm + weighted_residue)) * kSlack);
  packed.dot_residue_gain = widest.norm * kSlack;
  packed.dot_norm_gain = static_cast<float>((widest.residue + roundings * (widest.norm + widest.residue)) * kSlack);
  packed.watch_for_zeros = false;
  int run = 1;
  while (run < query.heads && packed.used_blocks[run] == packed.used_blocks[0]) ++run;
  packed.head_run = run >= 3 ? run : query.heads;  // shorter tiles lose more than skipping gains
  // Past this, so many scores are too close to call that the float screen is faster.
  return weighted_residue <= weighted_norm * 0x1p-11;
}

/// The blocks of dimensions that a tile of heads needs, as runs first .. end-1.
class BlockRuns {
 public:
  BlockRuns(uint64_t used, int blocks) : rest_(used), blocks_(blocks) {}

  FULMEN_INLINE bool next() {
    if (rest_ == 0) return false;
    first = std::countr_zero(rest_);
    rest_ |= rest_ - 1;
    end = std::countr_one(rest_);
    rest_ &= rest_ + 1;
    if (end == 64) end = blocks_;
    return true;
  }

  int first = 0;
  int end = 0;

 private:
  uint64_t rest_;
  int blocks_;
};

/// Adds each head's weighted dot products to `scores`, and, if it is given, keeps the largest in `largest_dots`.
template <class Type>
struct PanelScoring {
  const PackedQuery& query;
  const KeyPanel& panel;
  const KeyRows* next;
  int64_t keys_per_head;  ///< of `next`, so that prefetches spread over the whole panel's work
  float* scores;
  float* largest_dots;

  FULMEN_INLINE void prefetch_share(int64_t head, int64_t heads) const {
    const int64_t end = std::min<int64_t>((head + heads) * keys_per_head, kPanelKeys);
    for (int64_t key = head * keys_per_head; key < end; ++key) {
      prefetch_row(next->values[key], next->bytes.values);
      if (key % 8 == 7) __builtin_prefetch(next->scales[key], 0, 2);
    }
  }

  template <int Heads>
  void tile(int64_t head) const {
    uint64_t used = 0;
    FULMEN_UNROLL for (int h = 0; h < Heads; ++h) used |= query.used_blocks[head + h];
    if (next != nullptr) prefetch_share(head, Heads);
    const float* weights = query.weights + head;
    float* const totals = scores;
    float* const peaks = largest_dots;
    const auto floor = splat<F32>(query.relu ? 0.0F : -kInfinity);
    for (int64_t key = 0; key < kPanelKeys; key += int64_t{kTileVectors} * kLanes) {
      F32 dots[Heads][kTileVectors];
      Type::dots(query, head, panel, key, BlockRuns(used, query.dim / kBlock), dots);
      FULMEN_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
        const int64_t lane = key + v * kLanes;
        if (peaks != nullptr) {
          F32 peak = load<F32>(peaks + lane);
          FULMEN_UNROLL for (int h = 0; h < Heads; ++h) peak = max(peak, dots[h][v]);
          store(peaks + lane, peak);
        }
        F32 sum = load<F32>(totals + lane);
        FULMEN_UNROLL for (int h = 0; h < Heads; ++h) sum = fma(max(floor, dots[h][v]), splat<F32>(weights[h]), sum);
        store(totals + lane, sum);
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
void bracket(PackedQuery& query, const KeyPanel& panel, const KeyRows* next, float* low, float* high) {
  alignas(kCacheLine) float scores[kPanelKeys];
  alignas(kCacheLine) float largest_dots[kPanelKeys];
  FULMEN_UNROLL for (int key = 0; key < kPanelKeys; key += kLanes) {
    store(scores + key, F32{});
    store(largest_dots + key, splat<F32>(-kInfinity));
  }
  const bool watching = query.watch_for_zeros;
  const PanelScoring<Type> job = {query,  panel,
                                  next,   next != nullptr ? ceil_div(kPanelKeys, query.heads) : 0,
                                  scores, watching ? largest_dots : nullptr};
  for (int head = 0; head < query.heads; head += query.head_run) {
    for_each_tile<Type::kHeadsPerTile>(job, head, std::min(head + query.head_run, query.heads));
  }
  unsigned zeros = 0;
  for (int key = 0; key < kPanelKeys; key += kLanes) {
    const auto scale = load<F32>(&panel.scale[key]);
    const auto residue = load<F32>(&panel.residue[key]);
    const auto norm = load<F32>(&panel.norm[key]);
    const F32 score = load<F32>(scores + key) * scale;
    F32 error = residue * query.residue_gain + norm * query.norm_gain;
    error += (magnitude(score) + error) * 0.0F;  // turns an overflow into NaN
    if (watching) {
      // Where every head's dot product is surely negative, the score is exactly zero and needs no second look.
      const F32 dot_error = residue * query.dot_residue_gain + norm * query.dot_norm_gain;
      error = load<F32>(largest_dots + key) * scale + dot_error < 0 ? error * 0.0F : error;
    }
    zeros |= lanes_at_least(F32{}, magnitude(score));
    store(low + key, score - error);
    store(high + key, score + error);
  }
  query.watch_for_zeros = watching || (query.relu && zeros != 0);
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

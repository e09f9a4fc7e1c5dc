#pragma once

// Brackets a panel's scores. A screen is a struct that gives its type's few facts; this tiling serves them all.

#include "kernels/simd/pack_query.h"
#include "kernels/simd/tile.h"

namespace fulmen::FULMEN_PATH {

/// Whether it is one of screen_paired.h, whose tile has fewer heads.
template <class Type>
inline constexpr bool kPairsSteps = requires {
  &Type::add_pair;
};
template <class Type>
inline constexpr int kHeadsOfTile = kPairsSteps<Type> ? 4 : kTileRows;

/// Passes a tile of heads over the panel. It adds their weighted ReLUs to `scores`, or stores each one's weighted dot
/// products there, and keeps the largest in `largest_dots` if that is given.
template <class Type>
struct PanelScoring {
  using Word = typename Type::Word;
  static constexpr int kSpanSteps = kLeastSpan / Type::kPerWord;

  const PackedQuery& query;
  const KeyPanel& panel;
  float* scores;
  float* largest_dots;

  /// Skips the spans of dimensions that have no bit in `used`.
  template <int Heads, int Vectors>
  FULMEN_INLINE void find_dots(int64_t head, int64_t key, uint64_t used, F32 (&dots)[Heads][Vectors]) const {
    const int64_t words = query.dim / Type::kPerWord;
    const auto* heads = reinterpret_cast<const Word*>(query.values) + head * words;
    const auto* keys = reinterpret_cast<const Word*>(panel.values) + key;
    const int64_t span_steps = kSpanSteps << query.span_shift;
    typename Type::Sum sums[Heads][Vectors];
    if constexpr (kPairsSteps<Type>) {
      Type::sum_tile(sums, heads, words, query.offsets + head, keys, &panel.own_terms[key], words);
    } else {
      FULMEN_UNROLL for (int h = 0; h < Heads; ++h) {
        FULMEN_UNROLL for (int v = 0; v < Vectors; ++v) sums[h][v] = Type::start(query.offsets[head + h]);
      }
      while (used != 0) {
        const int64_t first = std::countr_zero(used) * span_steps;
        used |= used - 1;
        const int64_t end = std::min(std::countr_one(used) * span_steps, words);
        used &= used + 1;
        broadcast_tile<Type, std::min(kSpanSteps, 4)>(
            sums, heads + first, words, keys + first * (kPanelKeys / Type::kParts), kPanelKeys, end - first);
      }
    }
    FULMEN_UNROLL for (int h = 0; h < Heads; ++h) {
      FULMEN_UNROLL for (int v = 0; v < Vectors; ++v) dots[h][v] = Type::finish(sums[h][v]);
    }
  }

  template <int Heads>
  [[gnu::noinline]] void tile(int64_t head) {  // inlined, it spills
    constexpr bool kKeepsWidth = Type::kInteger && (kPairsSteps<Type> || Heads > 2);
    constexpr int kVectors = kSumsBlocks<Type> ? 2 : (kKeepsWidth ? kTileVectors : kFloatVectors<Heads>);
    constexpr int64_t kKeys = int64_t{kVectors} * kLanes;
    uint64_t used = 0;
    FULMEN_UNROLL for (int h = 0; h < Heads; ++h) used |= query.used_spans[head + h];
    const float* weights = query.weights + head;
    for (int64_t key = 0; key < kPanelKeys; key += kKeys) {
      F32 dots[Heads][kVectors];
      if constexpr (kSumsBlocks<Type>) {
        Type::sum_blocks(query, panel, head, key, dots);
      } else {
        find_dots(head, key, used, dots);
      }
      if (!query.summed) {
        FULMEN_UNROLL for (int h = 0; h < Heads; ++h) { FULMEN_UNROLL for (F32& dot : dots[h]) dot *= weights[h]; }
        store_tile(dots, scores + head * kPanelKeys + key, kPanelKeys);
        continue;
      }
      if (largest_dots != nullptr) {
        FULMEN_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          F32 peak = load<F32>(largest_dots + key + v * kLanes);
          FULMEN_UNROLL for (int h = 0; h < Heads; ++h) peak = weights[h] == 0 ? peak : max(peak, dots[h][v]);
          store(largest_dots + key + v * kLanes, peak);
        }
      }
      F32 sums[1][kVectors];
      load_tile(sums, scores + key, 0);
      FULMEN_UNROLL for (int h = 0; h < Heads; ++h) {
        const auto weight = splat<F32>(weights[h]);
        FULMEN_UNROLL for (int v = 0; v < kVectors; ++v) sums[0][v] = fma(max(F32{}, dots[h][v]), weight, sums[0][v]);
      }
      store_tile(sums, scores + key, 0);
    }
  }
};

/// Turns an overflow of either into NaN.
FULMEN_INLINE F32 checked_error(F32 score, F32 error) { return error + (magnitude(score) + error) * 0.0F; }

/// `low` holds the sums of the heads.
inline void bracket_sums(PackedQuery& query, const KeyPanel& panel, const float* largest_dots, float* low,
                         float* high) {
  const PackedQuery gains = query;
  unsigned zeros = 0;
  for (int key = 0; key < kPanelKeys; key += kLanes) {
    const auto scale = load<F32>(&panel.scale[key]);
    const auto residue = load<F32>(&panel.residue[key]);
    const auto norm = load<F32>(&panel.norm[key]);
    const F32 score = load<F32>(low + key) * scale;
    F32 error = checked_error(score, residue * gains.residue_gain + norm * gains.norm_gain);
    if (gains.watch_for_zeros) {
      // Where every live head's dot product is surely negative, the score is exactly zero and needs no second look.
      const F32 dot_error = residue * gains.dot_residue_gain + norm * gains.dot_norm_gain;
      error = load<F32>(largest_dots + key) * scale + dot_error < 0 ? error * 0.0F : error;
    }
    zeros |= lanes_at_least(F32{}, magnitude(score));
    store(low + key, score - error);
    store(high + key, score + error);
  }
  query.watch_for_zeros = gains.watch_for_zeros || zeros != 0;
}

/// `low` holds each head's weighted dot products.
inline void bracket_heads(const PackedQuery& query, const KeyPanel& panel, float* low, float* high) {
  for (int64_t key = 0; key < kPanelKeys; key += kLanes) {
    const auto scale = load<F32>(&panel.scale[key]);
    const F32 dot_error =
        load<F32>(&panel.residue[key]) * query.dot_residue_gain + load<F32>(&panel.norm[key]) * query.dot_norm_gain;
    for (int64_t head = 0; head < query.heads; ++head) {
      const int64_t lane = head * kPanelKeys + key;
      const F32 score = load<F32>(low + lane) * scale;
      const F32 error = checked_error(score, dot_error * query.weights[head]);
      store(low + lane, score - error);
      store(high + lane, score + error);
    }
  }
}

template <class Type>
void bracket(PackedQuery& query, const KeyPanel& panel, float* low, float* high) {
  alignas(kCacheLine) float largest_dots[kPanelKeys];
  FULMEN_UNROLL for (int key = 0; key < kPanelKeys; key += kLanes) {
    store(low + key, F32{});
    store(largest_dots + key, splat<F32>(-kInfinity));
  }
  PanelScoring<Type> job = {query, panel, low, query.watch_for_zeros ? largest_dots : nullptr};
  for (int head = 0; head < query.heads; head += query.head_run) {
    for_each_tile<kHeadsOfTile<Type>>(job, head, std::min(head + query.head_run, query.heads));
  }
  if (query.summed) {
    bracket_sums(query, panel, largest_dots, low, high);
  } else {
    bracket_heads(query, panel, low, high);
  }
}

/// Fills in kLanes keys' entries. Lanes that are set in `unfit` get a NaN norm; returns how many those are.
FULMEN_INLINE int describe_keys(KeyPanel& panel, int64_t key, F32 scale, F32 residue, F32 norm, I32 unfit = I32{}) {
  store(&panel.scale[key], scale);
  store(&panel.residue[key], scale * residue);
  store(&panel.norm[key], as<I32>(scale * norm + kNormFloor) | unfit);
  return std::popcount(~lanes_at_least(as<F32>(unfit), F32{}) & kAllLanes);
}

/// Asks for the lines of the next panel that match those about to be read. A burst of them all would stall.
FULMEN_INLINE void prefetch_next(const KeyRows& keys, int64_t key, int64_t offset) {
  if (keys.next == nullptr || offset % kCacheLine != 0) return;
  FULMEN_UNROLL for (int i = 0; i < kLanes; ++i) __builtin_prefetch(keys.next->values[key + i] + offset, 0, 2);
  if (offset == 0) __builtin_prefetch(keys.next->scales[key + kLanes - 1], 0, 2);
}

/// Word `step` of the panel's keys from `key` on.
FULMEN_INLINE std::byte* panel_word(const KeyPanel& panel, int64_t step, int64_t key) {
  return panel.values + (step * kPanelKeys + key) * 4;
}

/// The one-byte scales of up to four blocks, a key in each lane.
FULMEN_INLINE U32 scale_word(const KeyRows& keys, int64_t key, int64_t first_block) {
  if (keys.in_one_page && keys.bytes.scales == 4) return load<U32>(keys.scales[key]);
  const int64_t count = keys.bytes.scales - first_block;
  U32 word = {};
  if (count >= 4) {
    FULMEN_UNROLL for (int i = 0; i < kLanes; ++i) word[i] = load<uint32_t>(keys.scales[key + i] + first_block);
  } else {
    for (int i = 0; i < kLanes; ++i) word[i] = load_bytes(keys.scales[key + i] + first_block, count)[0];
  }
  return word;
}

FULMEN_INLINE U32 largest_byte(U32 words) {
  U8 bytes = as<U8>(words);
  FULMEN_UNROLL for (int shift = 16; shift >= 8; shift /= 2) {
    const U8 others = as<U8>(as<U32>(bytes) >> shift);
    bytes = bytes > others ? bytes : others;
  }
  return as<U32>(bytes) & 0xFF;
}

/// Puts kLanes keys' one-byte scales in the panel's staging, and returns each key's largest.
FULMEN_INLINE U32 stage_scales(const KeyRows& keys, int64_t key, const KeyPanel& panel) {
  U32 top = {};
  for (int64_t block = 0, blocks = keys.bytes.scales; block < blocks; block += 4) {
    const U32 word = scale_word(keys, key, block);
    const U32 largest = largest_byte(word);
    top = largest > top ? largest : top;
    store(panel.staging + block / 4 * kLanes, word);
  }
  return top;
}

FULMEN_INLINE U32 staged_scale(const KeyPanel& panel, int64_t block) {
  return (load<U32>(panel.staging + block / 4 * kLanes) >> (block % 4 * 8)) & 0xFF;
}

/// Screens that differ only in packing name the same Tiling, which is then compiled once.
template <class Type, const Screen* Wider = nullptr>
inline constexpr Screen kScreen = {pack_query<Type>, Type::pack_keys, bracket<typename Type::Tiling>, Wider};

}  // namespace fulmen::FULMEN_PATH

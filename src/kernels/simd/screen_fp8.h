#pragma once

// fp8 keys in int16, at twice float32's rate. A code times 16 is an integer from 0.5 up, so little is rounded away.

#include "kernels/simd/screen.h"

namespace fulmen::FULMEN_PATH {

struct Fp8Screen {
  using Word = uint32_t;
  using Vector = U32;
  using Sum = U32;
  static constexpr bool kInteger = true;
  static constexpr int kPerWord = 2;
  static constexpr int kRoundingsPerDimension = 0;
  static constexpr int kHeadsPerTile = kTileRows;
  static constexpr float kKeyFactor = 16;
  static constexpr float kLargestKey = kE4m3Max * kKeyFactor;

  FULMEN_INLINE static Sum add(Sum sum, Vector keys, Vector query) { return dot_i16(sum, keys, query); }

  /// As large as int16 allows while no dot product can reach 2^31.
  static int query_exponent(const float* head, int dim, float largest) {
    F32 sum = {};
    for (int i = 0; i < dim; i += kLanes) sum += magnitude(load<F32>(head + i));
    // Rounding adds up to a half for each dimension.
    const float limit = (0x1p31F / kLargestKey - 0.5F * static_cast<float>(dim)) / kSlack;
    const double total = std::min(sum_lanes(sum), FLT_MAX);
    if (total == FLT_MAX) return -126;
    return total == 0 ? 0 : std::min(std::ilogb(limit / total), 14 - floor_log2(largest));
  }

  static void store_query_block(const float* block, std::byte* target, int32_t& /*offset*/) {
    store_interleaved<std::int16_t>(block, target);
  }
  static void finish_offsets(int32_t* /*offsets*/, int /*blocks*/) {}

  template <int Heads>
  FULMEN_INLINE static void dots(const PackedQuery& query, int64_t head, const KeyPanel& panel, int64_t key,
                                 BlockRuns runs, F32 (&dots)[Heads][kTileVectors]) {
    U32 sums[Heads][kTileVectors];
    clear_tile(sums);
    while (runs.next()) add_blocks<Fp8Screen>(sums, query, head, panel, key, runs.first, runs.end);
    FULMEN_UNROLL for (int h = 0; h < Heads; ++h) {
      FULMEN_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[h][v] = to_float(as<I32>(sums[h][v]));
    }
  }

  /// The codes in the high bytes of 16-bit lanes, times 16 and cut towards zero.
  FULMEN_INLINE static I16 widen(U16 codes, U16 exponents) {
    const I16 value = as<I16>(times_power_of_two(((codes + codes) & 0x0E00) | 0x1000, exponents));
    return as<I16>(codes) < 0 ? -value : value;
  }

  /// Marks of kLanes keys, a byte for each place in a word.
  struct Marks {
    U8 rounded = {};   ///< counts the codes that may have lost a fraction
    U8 largest = {};   ///< the largest magnitude code
    U32 squares = {};  ///< of the packed values over 8, rounded down, so that a block's sum fits
  };

  /// Packs one block. With Lowered, each key's exponents first fall by its byte in `drop`.
  template <bool Lowered>
  FULMEN_INLINE static Marks pack_block(const KeyRows& keys, int64_t key, int64_t first, U8 drop, KeyPanel& panel) {
    Marks marks;
    const int64_t end = std::min<int64_t>(first + kFp8Block, keys.dim);
    for (int64_t offset = first; offset < end; offset += kVectorBytes) {
      U32 words[kLanes];
      load_transposed(&keys.values[key], offset, end, words);
      std::byte* target = panel_word(panel, offset / 2, key);
      FULMEN_UNROLL for (int64_t j = 0; j < kLanes; ++j) {
        const U8 magnitudes = as<U8>(words[j]) & 0x7F;
        U8 lowered = magnitudes;
        if constexpr (Lowered) lowered = (magnitudes > drop ? magnitudes : drop) - drop;
        marks.largest = marks.largest > magnitudes ? marks.largest : magnitudes;
        // Nonzero and below 0.5, as one unsigned comparison.
        marks.rounded = magnitudes - 1 < drop + 0x2F ? marks.rounded + 1 : marks.rounded;
        const U16 codes = as<U16>(words[j]);
        const I16 even = widen(codes << 8, (as<U16>(lowered) >> 3) & 15);
        const I16 odd = widen(codes, as<U16>(lowered) >> 11);
        store(target + (2 * j) * kPanelKeys * 4, even);
        store(target + (2 * j + 1) * kPanelKeys * 4, odd);
        marks.squares =
            add(add(marks.squares, as<U32>(even >> 3), as<U32>(even >> 3)), as<U32>(odd >> 3), as<U32>(odd >> 3));
      }
    }
    return marks;
  }

  FULMEN_INLINE static U32 scale_bits(const KeyRows& keys, int64_t key, int64_t block) {
    if (keys.in_one_page && keys.bytes.scales == 4) return load<U32>(keys.scales[key]);
    U32 bits = {};
    FULMEN_UNROLL for (int i = 0; i < kLanes; ++i) bits[i] = load<uint32_t>(keys.scales[key + i] + 4 * block);
    return bits;
  }

  static int pack_keys(const KeyRows& keys, KeyPanel& panel) {
    const int64_t blocks = ceil_div(keys.dim, kFp8Block);
    const float root_dim = std::sqrt(static_cast<float>(keys.dim));
    int unfit_keys = 0;
    for (int64_t key = 0; key < kPanelKeys; key += kLanes) {
      U32 top = {};
      for (int64_t block = 0; block < blocks; ++block) {
        const U32 bits = scale_bits(keys, key, block);
        top = bits > top ? bits : top;
      }
      I32 unfit = top >= uint32_t{kInfinityBits};  // negative, infinite or NaN
      U32 rounded = {};
      F32 squares = {};
      for (int64_t block = 0; block < blocks; ++block) {
        Marks marks;
        if (blocks == 1) {
          marks = pack_block<false>(keys, key, 0, U8{}, panel);
        } else {
          // A key's blocks can share its largest scale only if they differ by powers of two.
          const U32 gap = top - scale_bits(keys, key, block);
          unfit |= (gap & 0x7FFFFF) != 0;
          const U32 drop = gap >> 23 < 16 ? gap >> 23 : splat<U32>(16U);
          marks = pack_block<true>(keys, key, block * kFp8Block, as<U8>(drop * 0x08080808U), panel);
        }
        squares += to_float(as<I32>(marks.squares));
        rounded += (as<U32>(marks.rounded) * 0x01010101U) >> 24;
        unfit |= ((as<U32>(marks.largest) + 0x01010101U) & 0x80808080U) != 0;  // the NaN code
      }
      const F32 residue = sqrt(to_float(as<I32>(rounded))) * kSlack;
      const F32 norm = (sqrt(squares) + root_dim) * (8 * kSlack);
      unfit_keys += describe_keys(panel, key, as<F32>(top) / kKeyFactor, residue, norm, unfit);
    }
    return unfit_keys;
  }
};

}  // namespace fulmen::FULMEN_PATH

#pragma once

// Puts a query into a screen's type, and bounds the error that this leaves. docs/architecture.md has the bound.

namespace fulmen::FULMEN_PATH {

/// Dimensions come in blocks of this many.
inline constexpr int kBlock = 32;
/// Covers the rounding of the bound's own arithmetic, for up to kMaxDim terms.
inline constexpr float kSlack = 1.01F;
/// Added to every key's norm. It covers whatever underflowed on the way to a score.
inline constexpr float kNormFloor = 0x1p-50F;

/// The fewest dimensions that are skipped where a query is zero. Every packing keeps them together.
inline constexpr int kLeastSpan = 8;

/// The exponent e with 2^e <= value < 2^(e+1); -127 for zero and subnormals.
FULMEN_INLINE int floor_log2(float value) { return (magnitude_bits(value) >> 23) - 127; }

/// Stores a block's integers in the order in which key words unpack: a word's integers lie Stride dimensions apart.
template <class Integer, int Stride = 2>
FULMEN_INLINE void store_interleaved(const float* block, std::byte* target) {
  constexpr int kPerWord = 4 / sizeof(Integer);
  using Integers [[gnu::vector_size(16 * sizeof(Integer))]] = Integer;
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = int32_t;
  for (int64_t half = 0; half < kBlock; half += 16) {
    Floats floats;
    std::memcpy(&floats, block + half, sizeof(floats));
    Integers v = __builtin_convertvector(__builtin_convertvector(floats, Words), Integers);
    if constexpr (Stride == 4) {
      static_assert(kPerWord == 2);
      v = __builtin_shufflevector(v, v, 0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15);
    } else if constexpr (kPerWord == 2) {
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

/// Whether it is one of screen_blockwise.h.
template <class Type>
inline constexpr bool kSumsBlocks = requires {
  &Type::pack_blocks;
};

template <class Type>
PackedHead pack_head(const float* head, float factor, int64_t index, PackedQuery& packed) {
  const int blocks = packed.dim / kBlock;
  std::byte* const values = packed.values + index * packed.dim / Type::kPerWord * 4;
  F32 squares = {};
  F32 lost = {};
  uint64_t used = 0;
  for (int block = 0; block < blocks; ++block) {
    alignas(kCacheLine) float kept[kBlock];
    uint32_t zeros = 0;
    FULMEN_UNROLL for (int64_t i = 0; i < kBlock; i += kLanes) {
      const F32 scaled = load<F32>(head + int64_t{block} * kBlock + i) * factor;
      const F32 rounded = Type::kInteger ? round_small(scaled) : scaled;
      squares = fma(scaled, scaled, squares);
      lost = fma(scaled - rounded, scaled - rounded, lost);
      zeros |= lanes_at_least(F32{}, magnitude(rounded)) << i;
      store(kept + i, rounded);
    }
    FULMEN_UNROLL for (int i = 0; i < kBlock; i += kLeastSpan) {
      used |= uint64_t{(~zeros >> i & 0xFF) != 0} << ((block * kBlock + i) / kLeastSpan >> packed.span_shift);
    }
    Type::store_query_block(kept, values + int64_t{block} * kBlock / Type::kPerWord * 4);
  }
  packed.used_spans[index] = used;
  packed.offsets[index] = Type::offset_of(values, packed.dim);
  return {std::sqrt(sum_lanes(squares)), std::sqrt(sum_lanes(lost))};
}

/// Whether the screen scales a head by any float, which costs a rounding, and not by a power of two.
template <class Type>
inline constexpr bool kHasQueryFactor = requires {
  &Type::query_factor;
};

template <class Type>
float query_factor(const float* head, int dim, float largest) {
  if constexpr (kHasQueryFactor<Type>) {
    return Type::query_factor(largest);
  } else {
    return power_of_two(std::clamp(Type::query_exponent(head, dim, largest), -126, 126));
  }
}

template <class Type>
bool pack_query(const QueryRow& query, PackedQuery& packed) {
  packed.heads = query.heads;
  packed.dim = query.dim;
  packed.summed = query.summed;
  packed.span_shift = std::bit_width(static_cast<unsigned>(query.dim - 1) / (64 * kLeastSpan));
  double weighted_norm = 0;
  double weighted_residue = 0;
  PackedHead widest = {};
  for (int64_t h = 0; h < query.heads; ++h) {
    const float* head = query.values + h * query.dim;
    const float factor = query_factor<Type>(head, query.dim, query.largest[h]);
    PackedHead packed_head = {};
    if constexpr (kSumsBlocks<Type>) {
      packed_head = Type::pack_blocks(head, factor, h, packed);
    } else {
      packed_head = pack_head<Type>(head, factor, h, packed);
    }
    const double weight = query.largest[h] == 0 ? 0.0 : query.weights[h] * query.unit / factor;
    // Only a head that adds exactly nothing gets the weight 0.
    packed.weights[h] =
        weight == 0 ? 0 : static_cast<float>(std::copysign(std::max<double>(std::abs(weight), FLT_MIN), weight));
    widest = {std::max(widest.norm, packed_head.norm), std::max(widest.residue, packed_head.residue)};
    weighted_norm += std::abs(weight) * packed_head.norm;
    weighted_residue += std::abs(weight) * packed_head.residue;
  }
  // Roundings on the way: the dot product's, one per head, and a few for conversions, the scale and the bracket.
  constexpr int kFew = kHasQueryFactor<Type> ? 9 : 8;
  const double roundings =
      (Type::kRoundingsPerDimension * query.dim + (query.summed ? query.heads : 1) + kFew) * 0x1p-24;
  packed.residue_gain = static_cast<float>(weighted_norm * kSlack);
  packed.norm_gain = static_cast<float>((weighted_residue + roundings * (weighted_norm + weighted_residue)) * kSlack);
  packed.dot_residue_gain = widest.norm * kSlack;
  packed.dot_norm_gain = static_cast<float>((widest.residue + roundings * (widest.norm + widest.residue)) * kSlack);
  packed.watch_for_zeros = false;
  int run = 1;
  while (run < query.heads && packed.used_spans[run] == packed.used_spans[0]) ++run;
  packed.head_run = run >= 3 ? run : query.heads;  // shorter tiles lose more than skipping gains
  // Past this, so many scores are too close to call that the float screen is faster.
  return weighted_residue <= weighted_norm * 0x1p-11;
}

}  // namespace fulmen::FULMEN_PATH

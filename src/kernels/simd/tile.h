#pragma once

// The register tile that the screens, attention and the transposed product share.

namespace fulmen::FULMEN_PATH {

/// An operation says how a broadcast word and a vector of words add to a sum.
template <class WordType, class VectorType, class SumType = VectorType>
struct Operation {
  using Word = WordType;
  using Vector = VectorType;
  using Sum = SumType;
  /// The steps that one stored vector holds.
  static constexpr int kParts = 1;
  FULMEN_INLINE static Vector read(const Word* source, int /*part*/) { return load<Vector>(source); }
};

struct FloatDot : Operation<float, F32> {
  FULMEN_INLINE static Sum add(Sum sum, Vector vector, Vector word) { return fma(vector, word, sum); }
};

/// Each stored word holds the bf16 of two steps, which halves what a panel takes of L1.
struct PairedBf16Dot : FloatDot {
  static constexpr int kParts = 2;
  FULMEN_INLINE static Sum add(Sum sum, Vector vector, Vector word) { return accumulate(sum, vector, word); }
  FULMEN_INLINE static F32 read(const float* source, int part) {
    return as<F32>(part == 0 ? load<U32>(source) << 16 : load<U32>(source) & 0xFFFF0000U);
  }
};

/// A tile of few rows is wider, so that it still has enough sums to hide a multiply-add's latency.
template <int Rows>
inline constexpr int kFloatVectors = 2 * Rows <= kTileRows ? std::min(2 * kTileVectors, 64 / kLanes) : kTileVectors;

/// One step of broadcast_tile. The shorter side stays in registers while the longer passes by.
template <class Type, int Rows, int Vectors>
FULMEN_INLINE void broadcast_step(typename Type::Sum (&sums)[Rows][Vectors], const typename Type::Word* words,
                                  int64_t word_stride, const typename Type::Word* vectors, int part) {
  using Vector = typename Type::Vector;
  constexpr int64_t kWidth = sizeof(Vector) / sizeof(*words);
  if constexpr (Vectors > kTileVectors) {
    Vector held[Rows];
    FULMEN_UNROLL for (int r = 0; r < Rows; ++r) {
      held[r] = splat<Vector>(load<typename Type::Word>(words + r * word_stride));
    }
    FULMEN_UNROLL for (int v = 0; v < Vectors; ++v) {
      auto vector = Type::read(vectors + v * kWidth, part);
      if constexpr (Rows > 1) hide_value(vector);  // or GCC loads it again for each row
      FULMEN_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = Type::add(sums[r][v], vector, held[r]);
    }
  } else {
    Vector held[Vectors];
    FULMEN_UNROLL for (int v = 0; v < Vectors; ++v) {
      auto vector = Type::read(vectors + v * kWidth, part);
      if constexpr (Rows > 1) hide_value(vector);
      held[v] = vector;
    }
    FULMEN_UNROLL for (int r = 0; r < Rows; ++r) {
      const auto word = splat<Vector>(load<typename Type::Word>(words + r * word_stride));
      FULMEN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Type::add(sums[r][v], held[v], word);
    }
  }
}

/// sums[r][v] += sum over s < steps of words[r * word_stride + s] * (vector v of step s). Each lane sums in ascending
/// s. Strides are in words, and `steps` is a multiple of Unroll.
template <class Type, int Unroll = 1, int Rows, int Vectors>
FULMEN_INLINE void broadcast_tile(typename Type::Sum (&sums)[Rows][Vectors], const typename Type::Word* words,
                                  int64_t word_stride, const typename Type::Word* vectors, int64_t vector_stride,
                                  int64_t steps) {
  // Tiles of 24 sums leave the loop's own instructions room enough.
  constexpr int kSteps = kTileVectors == 2 ? Unroll : std::min(Unroll, 2);
  static_assert(kSteps % Type::kParts == 0);
  for (const auto* end = words + steps; words != end; words += kSteps) {
    if constexpr (kSteps > 1) asm("" : "+r"(words));  // or GCC keeps a register for each row's offset in each step
    FULMEN_UNROLL for (int s = 0; s < kSteps; ++s) {
      broadcast_step<Type>(sums, words + s, word_stride, vectors + s / Type::kParts * vector_stride, s % Type::kParts);
    }
    vectors += kSteps / Type::kParts * vector_stride;
  }
}

template <class Vector, int Rows, int Vectors>
FULMEN_INLINE void clear_tile(Vector (&sums)[Rows][Vectors]) {
  FULMEN_UNROLL for (int r = 0; r < Rows; ++r) {
    FULMEN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Vector{};
  }
}

template <int Rows, int Vectors>
FULMEN_INLINE void load_tile(F32 (&sums)[Rows][Vectors], const float* corner, int64_t stride) {
  FULMEN_UNROLL for (int64_t r = 0; r < Rows; ++r) {
    FULMEN_UNROLL for (int64_t v = 0; v < Vectors; ++v) sums[r][v] = load<F32>(corner + r * stride + v * kLanes);
  }
}

template <int Rows, int Vectors>
FULMEN_INLINE void store_tile(const F32 (&sums)[Rows][Vectors], float* corner, int64_t stride) {
  FULMEN_UNROLL for (int64_t r = 0; r < Rows; ++r) {
    FULMEN_UNROLL for (int64_t v = 0; v < Vectors; ++v) store(corner + r * stride + v * kLanes, sums[r][v]);
  }
}

/// Covers first .. end-1 with job.tile<N>(start), using the largest N <= Most that fits.
/// Jobs are structs because compilers disagree on whether a lambda inherits the target region.
template <int Most, class Job>
FULMEN_INLINE void for_each_tile(Job& job, int64_t first, int64_t end) {
  for (; first + Most <= end; first += Most) job.template tile<Most>(first);
  if constexpr (Most > 1) for_each_tile<Most - 1>(job, first, end);
}

/// out[r, 0 .. columns) += sum over s < steps of factors[r, s] * panel[s, ..]. `columns` is whole vectors.
struct Accumulation {
  float* out;
  int64_t out_stride;
  const float* factors;
  int64_t factor_stride;
  const float* panel;
  int64_t panel_stride;
  int64_t steps;
  int64_t columns;

  template <int Rows, int Vectors>
  FULMEN_INLINE void part(int64_t row, int64_t column) const {
    float* corner = out + row * out_stride + column;
    F32 sums[Rows][Vectors];
    load_tile(sums, corner, out_stride);
    broadcast_tile<FloatDot>(sums, factors + row * factor_stride, factor_stride, panel + column, panel_stride, steps);
    store_tile(sums, corner, out_stride);
  }

  template <int Rows>
  void tile(int64_t row) const {
    constexpr int64_t kWide = int64_t{kTileVectors} * kLanes;
    int64_t column = 0;
    for (; column + kWide <= columns; column += kWide) part<Rows, kTileVectors>(row, column);
    for (; column < columns; column += kLanes) part<Rows, 1>(row, column);
  }
};

/// words[j] gets 32-bit word j of each of kLanes rows, read from `offset` on. Words past `row_bytes` are zero.
FULMEN_INLINE void load_transposed(const std::byte* const* rows, int64_t offset, int64_t row_bytes,
                                   U32 (&words)[kLanes]) {
  if (offset + kVectorBytes <= row_bytes) {
    load_columns(rows, offset, words);
  } else {
    FULMEN_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = load_bytes(rows[i] + offset, row_bytes - offset);
    transpose(words);
  }
}

/// Reads `count` <= kLanes floats; the rest are zero.
FULMEN_INLINE F32 load_floats(const float* source, int64_t count) {
  return count >= kLanes ? load<F32>(source) : as<F32>(load_bytes(source, count * 4));
}

FULMEN_INLINE void store_floats(float* target, F32 values, int64_t count) {
  if (count >= kLanes) {
    store(target, values);
  } else {
    std::memcpy(target, &values, count * sizeof(float));
  }
}

/// Asks for a row's cache lines, into L2: L1 is busy with the tile at hand.
FULMEN_INLINE void prefetch_row(const std::byte* row, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(row + offset, 0, 2);
}

}  // namespace fulmen::FULMEN_PATH

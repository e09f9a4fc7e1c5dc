#pragma once

// The vector layer in plain C++, and the definition of every path's operations. With FULMEN_PORTABLE_LANES = 16 it
// takes the shape of the AVX-512 layer, so that machines without AVX-512 can test that tiling.

namespace fulmen::FULMEN_PATH {
inline constexpr int kLanes = FULMEN_PORTABLE_LANES;
}

#include "kernels/simd/types.h"

namespace fulmen::FULMEN_PATH {

/// A broadcast tile is kTileRows scalars by kTileVectors vectors; a matrix tile is kMatmulRows inputs by four rows.
inline constexpr int kTileRows = kLanes == 16 ? 6 : 3;
inline constexpr int kTileVectors = 4;
inline constexpr int kMatmulRows = kLanes == 16 ? 6 : 3;
/// Up to this many inputs, decoding weights for each matrix tile costs less than sharing a decoded panel.
inline constexpr int kStreamedRows = kLanes == 16 ? 8 : 4;
/// Whether fp8 weights pass through fp16, which pays where one instruction converts that.
inline constexpr bool kWidensFp8 = kLanes == 16;
/// Whether dot_bytes sums into 32 bits, and whether its first bytes are signed as its second are.
inline constexpr bool kHasByteDot = true;
inline constexpr bool kSignedByteDot = false;

/// Fused or not: the error bounds allow both.
template <class Vector>
FULMEN_INLINE Vector fma(Vector a, Vector b, Vector sum) {
  return a * b + sum;
}

/// The same, for a tile that fills the registers: a compiler that chooses where each sum goes would spill some.
FULMEN_INLINE F32 accumulate(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }

/// Both return b if either is NaN.
FULMEN_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
FULMEN_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }

inline F32 sqrt(F32 a) {
  for (int i = 0; i < kLanes; ++i) a[i] = std::sqrt(a[i]);
  return a;
}

/// Each lane adds the dot product of its two int16 or four bytes. The sums wrap.
inline U32 dot_i16(U32 sum, U32 a, U32 b) {
  const I32 low = (as<I32>(a << 16) >> 16) * (as<I32>(b << 16) >> 16);
  return sum + as<U32>(low) + as<U32>((as<I32>(a) >> 16) * (as<I32>(b) >> 16));
}
inline U32 dot_bytes(U32 sum, U32 a, U32 b) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a << shift >> 24) * as<U32>(as<I32>(b << shift) >> 24);
  return sum;
}

/// floor(mantissa * 2^(exponent - 15)), for a mantissa below 2^15 and an exponent below 16.
inline U16 times_power_of_two(U16 mantissa, U16 exponent) { return mantissa >> (exponent ^ 15); }
/// For values below 2^15.
inline U16 halve_up(U16 value) { return (value + 1) >> 1; }

/// Each byte comes from its place among the same sixteen.
inline U32 pick_bytes(U32 bytes, U32 places) {
  U8 picked = {};
  for (int i = 0; i < kVectorBytes; ++i) picked[i] = as<U8>(bytes)[i / 16 * 16 + as<U8>(places)[i]];
  return as<U32>(picked);
}

/// Replaces each byte, which is below 16, by its entry in the table.
inline U32 look_up(const uint8_t* table, U32 nibbles) {
  U8 bytes = as<U8>(nibbles);
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = table[bytes[i]];
  return as<U32>(bytes);
}

/// Bit i says whether a[i] >= b[i].
inline unsigned lanes_at_least(F32 a, F32 b) {
  unsigned lanes = 0;
  for (int i = 0; i < kLanes; ++i) lanes |= static_cast<unsigned>(a[i] >= b[i]) << i;
  return lanes;
}

/// Stores the chosen lanes side by side. It may overwrite the rest of a whole vector.
template <class Vector>
inline void store_lanes(void* target, Vector vector, unsigned lanes) {
  Vector chosen = {};
  for (int i = 0, count = 0; i < kLanes; ++i) {
    chosen[count] = vector[i];
    count += static_cast<int>((lanes >> i) & 1);
  }
  store(target, chosen);
}

/// Reads 1 .. kVectorBytes bytes; the rest are zero.
inline U32 load_bytes(const void* source, int64_t count) {
  U32 vector = {};
  std::memcpy(&vector, source, count);
  return vector;
}

/// Each reads kLanes codes.
FULMEN_INLINE F32 load_bf16(const void* source) {
  using Codes [[gnu::vector_size(2 * kLanes)]] = uint16_t;
  return as<F32>(__builtin_convertvector(load<Codes>(source), U32) << 16);
}
inline F32 load_fp16(const void* source) {
  F32 values = {};
  for (int i = 0; i < kLanes; ++i) values[i] = from_fp16(load<uint16_t>(static_cast<const uint16_t*>(source) + i));
  return values;
}
inline F32 load_e4m3_over_256(const void* source) {
  F32 values = {};
  for (int i = 0; i < kLanes; ++i) values[i] = kE4m3Values[static_cast<const uint8_t*>(source)[i]];
  return values * 0x1p-8F;
}
/// Reads 2 * kLanes e4m3 codes, and gives the fp16 codes of their values over 256.
FULMEN_INLINE U16 load_e4m3_as_fp16(const void* source) {
  using Codes [[gnu::vector_size(2 * kLanes)]] = std::int8_t;
  const U16 half = __builtin_convertvector(load<Codes>(source), U16) << 7;
  return half ^ ((half + 0x80) & 0x4000);  // clears the copy of the sign; only NaN carries into it
}

inline void transpose(U32 (&rows)[kLanes]) {
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < i; ++j) {
      const uint32_t entry = rows[i][j];
      rows[i][j] = rows[j][i];
      rows[j][i] = entry;
    }
  }
}

/// words[j] gets word j of the vector at `offset` in each row.
FULMEN_INLINE void load_columns(const std::byte* const* rows, int64_t offset, U32 (&words)[kLanes]) {
  FULMEN_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = load<U32>(rows[i] + offset);
  transpose(words);
}

inline float sum_lanes(F32 vector) {
  F32x4 sum = quarter(vector, 0);
  for (int i = 1; i < kLanes / 4; ++i) sum += quarter(vector, i);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

inline float max_lane(F32 vector) {
  float largest = vector[0];
  for (int i = 1; i < kLanes; ++i) largest = std::max(largest, static_cast<float>(vector[i]));
  return largest;
}

/// The sum of each vector's lanes, all four in the same order.
inline F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) {
  return F32x4{sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
}

/// Stops the compiler from reasoning about a value.
template <class Vector>
FULMEN_INLINE void hide_value(Vector& vector) {
#if defined(__x86_64__) && FULMEN_PORTABLE_LANES == 4
  asm volatile("" : "+x"(vector));
#elif defined(__aarch64__) && FULMEN_PORTABLE_LANES == 4
  asm volatile("" : "+w"(vector));
#else
  asm volatile("" : "+m"(vector));
#endif
}

}  // namespace fulmen::FULMEN_PATH

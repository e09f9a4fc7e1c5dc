#pragma once

// The NEON vector layer. portable/vector.h says what each operation means.

namespace fulmen::FULMEN_PATH {
inline constexpr int kLanes = 4;
}

#include "kernels/simd/types.h"

namespace fulmen::FULMEN_PATH {

inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = 4;
inline constexpr int kMatmulRows = 5;
inline constexpr int kStreamedRows = 8;
inline constexpr bool kWidensFp8 = true;
inline constexpr bool kHasByteDot = true;
inline constexpr bool kSignedByteDot = true;

template <class Vector>
FULMEN_INLINE void hide_value(Vector& vector) {
  asm volatile("" : "+w"(vector));
}

FULMEN_INLINE F32 fma(F32 a, F32 b, F32 sum) { return vfmaq_f32(sum, a, b); }
FULMEN_INLINE F32 accumulate(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }
FULMEN_INLINE F64 fma(F64 a, F64 b, F64 sum) { return vfmaq_f64(sum, a, b); }
// Neither fmax nor fmaxnm treats a NaN as the layer must.
FULMEN_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
FULMEN_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
FULMEN_INLINE F32 sqrt(F32 a) { return vsqrtq_f32(a); }

FULMEN_INLINE U32 dot_i16(U32 sum, U32 a, U32 b) {
  const auto x = as<int16x8_t>(a);
  const auto y = as<int16x8_t>(b);
  return sum + as<U32>(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

// Only the paths that have these two instructions call them.
FULMEN_INLINE U32 dot_bytes(U32 sum, U32 a, U32 b) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
FULMEN_INLINE F32 dot_bf16(F32 sum, U32 a, U32 b) {
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

FULMEN_INLINE U16 times_power_of_two(U16 mantissa, U16 exponent) { return mantissa >> (exponent ^ 15); }
FULMEN_INLINE U16 halve_up(U16 value) { return (value + 1) >> 1; }

FULMEN_INLINE U32 pick_bytes(U32 bytes, U32 places) {
  return as<U32>(vqtbl1q_u8(as<uint8x16_t>(bytes), as<uint8x16_t>(places)));
}
FULMEN_INLINE U32 look_up(const uint8_t* table, U32 nibbles) {
  return as<U32>(vqtbl1q_u8(vld1q_u8(table), as<uint8x16_t>(nibbles)));
}

FULMEN_INLINE unsigned lanes_at_least(F32 a, F32 b) { return vaddvq_u32(as<U32>(a >= b) & U32{1, 2, 4, 8}); }

template <class Vector>
FULMEN_INLINE void store_lanes(void* target, Vector vector, unsigned lanes) {
  const U32 numbers = splat<U32>(static_cast<uint32_t>(kSetBitNumbers[lanes])) >> U32{0, 8, 16, 24} & 0xFF;
  store(target, vqtbl1q_u8(as<uint8x16_t>(vector), as<uint8x16_t>(numbers * 0x04040404U + 0x03020100U)));
}

FULMEN_INLINE U32 load_bytes(const void* source, int64_t count) {
  U32 vector = {};
  std::memcpy(&vector, source, count);
  return vector;
}

FULMEN_INLINE F32 load_bf16(const void* source) { return as<F32>(vshll_n_u16(load<uint16x4_t>(source), 16)); }
FULMEN_INLINE F32 load_fp16(const void* source) { return vcvt_f32_f16(load<float16x4_t>(source)); }

FULMEN_INLINE U16 load_e4m3_as_fp16(const void* source) {
  const auto half = as<U16>(vshll_n_s8(load<int8x8_t>(source), 7));
  return half ^ ((half + 0x80) & 0x4000);
}
FULMEN_INLINE F32 load_e4m3_over_256(const void* source) {
  const uint64_t codes = load<uint32_t>(source);
  return vcvt_f32_f16(vget_low_f16(as<float16x8_t>(load_e4m3_as_fp16(&codes))));
}

FULMEN_INLINE void transpose(U32 (&rows)[kLanes]) {
  const U32 a[4] = {vzip1q_u32(rows[0], rows[2]), vzip2q_u32(rows[0], rows[2]), vzip1q_u32(rows[1], rows[3]),
                    vzip2q_u32(rows[1], rows[3])};
  FULMEN_UNROLL for (int64_t i = 0; i < 2; ++i) {
    rows[2 * i] = vzip1q_u32(a[i], a[i + 2]);
    rows[2 * i + 1] = vzip2q_u32(a[i], a[i + 2]);
  }
}

FULMEN_INLINE void load_columns(const std::byte* const* rows, int64_t offset, U32 (&words)[kLanes]) {
  FULMEN_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = load<U32>(rows[i] + offset);
  transpose(words);
}

FULMEN_INLINE F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }
FULMEN_INLINE float sum_lanes(F32 vector) { return vaddvq_f32(vector); }
FULMEN_INLINE float max_lane(F32 vector) { return vmaxvq_f32(vector); }

}  // namespace fulmen::FULMEN_PATH

#pragma once

// The AVX-512 vector layer. portable/vector.h says what each operation means.

namespace fulmen::FULMEN_PATH {
inline constexpr int kLanes = 16;
}

#include "kernels/avx2/e4m3.h"
#include "kernels/simd/types.h"

namespace fulmen::FULMEN_PATH {

inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = 4;
inline constexpr int kMatmulRows = 6;
inline constexpr int kStreamedRows = 8;
inline constexpr bool kWidensFp8 = true;
inline constexpr bool kHasByteDot = true;
inline constexpr bool kSignedByteDot = false;

FULMEN_INLINE F32 fma(F32 a, F32 b, F32 sum) { return _mm512_fmadd_ps(a, b, sum); }
FULMEN_INLINE F32 accumulate(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }
FULMEN_INLINE F64 fma(F64 a, F64 b, F64 sum) { return _mm512_fmadd_pd(a, b, sum); }
FULMEN_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
FULMEN_INLINE F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
FULMEN_INLINE F32 sqrt(F32 a) { return _mm512_sqrt_ps(a); }

// As intrinsics, GCC 12 copies the accumulator around each of these.
FULMEN_INLINE U32 dot_i16(U32 sum, U32 a, U32 b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
FULMEN_INLINE U32 dot_bytes(U32 sum, U32 a, U32 b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

FULMEN_INLINE U16 times_power_of_two(U16 mantissa, U16 exponent) {
  return as<U16>(_mm512_srlv_epi16(as<__m512i>(mantissa), as<__m512i>(exponent ^ 15)));
}

FULMEN_INLINE U16 halve_up(U16 value) { return as<U16>(_mm512_avg_epu16(as<__m512i>(value), __m512i{})); }

FULMEN_INLINE U32 pick_bytes(U32 bytes, U32 places) {
  return as<U32>(_mm512_shuffle_epi8(as<__m512i>(bytes), as<__m512i>(places)));
}
FULMEN_INLINE U32 look_up(const uint8_t* table, U32 nibbles) {
  return as<U32>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), as<__m512i>(nibbles)));
}

FULMEN_INLINE unsigned lanes_at_least(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

template <class Vector>
FULMEN_INLINE void store_lanes(void* target, Vector vector, unsigned lanes) {
  // Compressing straight into memory is very slow on Zen 4.
  store(target, _mm512_maskz_compress_epi32(static_cast<__mmask16>(lanes), as<__m512i>(vector)));
}

FULMEN_INLINE U32 load_bytes(const void* source, int64_t count) {
  return as<U32>(_mm512_maskz_loadu_epi8(~uint64_t{0} >> (64 - count), source));
}

FULMEN_INLINE F32 load_bf16(const void* source) {
  return as<F32>(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(source)), 16));
}
FULMEN_INLINE F32 load_fp16(const void* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }
FULMEN_INLINE F32 load_e4m3_over_256(const void* source) {
  return _mm512_cvtph_ps(e4m3_as_fp16(load<__m128i>(source)));
}
FULMEN_INLINE U16 load_e4m3_as_fp16(const void* source) {
  const U16 half = as<U16>(_mm512_cvtepi8_epi16(load<__m256i>(source))) << 7;
  return half ^ ((half + 0x80) & 0x4000);  // as in e4m3_as_fp16
}

FULMEN_INLINE void transpose(U32 (&rows)[kLanes]) {
  __m512 a[16];
  __m512 b[16];
  FULMEN_UNROLL for (int i = 0; i < 16; i += 2) {
    a[i] = _mm512_unpacklo_ps(as<F32>(rows[i]), as<F32>(rows[i + 1]));
    a[i + 1] = _mm512_unpackhi_ps(as<F32>(rows[i]), as<F32>(rows[i + 1]));
  }
  FULMEN_UNROLL for (int i = 0; i < 16; i += 4) {
    b[i] = _mm512_shuffle_ps(a[i], a[i + 2], 0x44);
    b[i + 1] = _mm512_shuffle_ps(a[i], a[i + 2], 0xEE);
    b[i + 2] = _mm512_shuffle_ps(a[i + 1], a[i + 3], 0x44);
    b[i + 3] = _mm512_shuffle_ps(a[i + 1], a[i + 3], 0xEE);
  }
  FULMEN_UNROLL for (int i = 0; i < 4; ++i) {
    const __m512 even_low = _mm512_shuffle_f32x4(b[i], b[i + 4], 0x88);
    const __m512 odd_low = _mm512_shuffle_f32x4(b[i], b[i + 4], 0xDD);
    const __m512 even_high = _mm512_shuffle_f32x4(b[i + 8], b[i + 12], 0x88);
    const __m512 odd_high = _mm512_shuffle_f32x4(b[i + 8], b[i + 12], 0xDD);
    rows[i] = as<U32>(_mm512_shuffle_f32x4(even_low, even_high, 0x88));
    rows[i + 4] = as<U32>(_mm512_shuffle_f32x4(odd_low, odd_high, 0x88));
    rows[i + 8] = as<U32>(_mm512_shuffle_f32x4(even_low, even_high, 0xDD));
    rows[i + 12] = as<U32>(_mm512_shuffle_f32x4(odd_low, odd_high, 0xDD));
  }
}

FULMEN_INLINE void load_columns(const std::byte* const* rows, int64_t offset, U32 (&words)[kLanes]) {
  FULMEN_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = load<U32>(rows[i] + offset);
  transpose(words);
}

FULMEN_INLINE F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) {
  const F32 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const F32 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const F32 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

FULMEN_INLINE float sum_lanes(F32 vector) { return _mm512_reduce_add_ps(vector); }
FULMEN_INLINE float max_lane(F32 vector) { return _mm512_reduce_max_ps(vector); }

template <class Vector>
FULMEN_INLINE void hide_value(Vector& vector) {
  asm volatile("" : "+v"(vector));
}

}  // namespace fulmen::FULMEN_PATH

#pragma once

// The AVX2 vector layer. portable/vector.h says what each operation means.

namespace fulmen::FULMEN_PATH {
inline constexpr int kLanes = 8;
}

#include "kernels/avx2/e4m3.h"
#include "kernels/simd/types.h"

namespace fulmen::FULMEN_PATH {

inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = 2;
inline constexpr int kMatmulRows = 3;
inline constexpr int kStreamedRows = 16;
inline constexpr bool kWidensFp8 = true;
inline constexpr bool kSignedByteDot = false;

template <class Vector>
FULMEN_INLINE void hide_value(Vector& vector) {
  asm volatile("" : "+x"(vector));
}

FULMEN_INLINE F32 fma(F32 a, F32 b, F32 sum) { return _mm256_fmadd_ps(a, b, sum); }
FULMEN_INLINE F32 accumulate(F32 sum, F32 a, F32 b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
FULMEN_INLINE F64 fma(F64 a, F64 b, F64 sum) { return _mm256_fmadd_pd(a, b, sum); }
FULMEN_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
FULMEN_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
FULMEN_INLINE F32 sqrt(F32 a) { return _mm256_sqrt_ps(a); }

#ifdef FULMEN_VNNI_ENCODING
inline constexpr bool kHasByteDot = true;
FULMEN_INLINE U32 dot_i16(U32 sum, U32 a, U32 b) {
  asm(FULMEN_VNNI_ENCODING " vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
FULMEN_INLINE U32 dot_bytes(U32 sum, U32 a, U32 b) {
  asm(FULMEN_VNNI_ENCODING " vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
#else
inline constexpr bool kHasByteDot = false;
// Written out so that the compiler cannot regroup them and spill the tile.
FULMEN_INLINE U32 dot_i16(U32 sum, U32 a, U32 b) {
  U32 products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}
/// Without a byte dot product, each lane keeps two wrapping 16-bit sums: of its first two bytes and its last two.
FULMEN_INLINE U32 dot_bytes(U32 sum, U32 a, U32 b) {
  U32 products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}
/// A true 32-bit sum of signed bytes' products. No byte of `b` is -128.
FULMEN_INLINE U32 dot_signed_bytes(U32 sum, U32 a, U32 b) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(as<__m256i>(a)), _mm256_sign_epi8(as<__m256i>(b), as<__m256i>(a)));
  return dot_i16(sum, as<U32>(pairs), splat<U32>(0x10001U));
}
#endif

FULMEN_INLINE U32 pick_bytes(U32 bytes, U32 places) {
  return as<U32>(_mm256_shuffle_epi8(as<__m256i>(bytes), as<__m256i>(places)));
}
FULMEN_INLINE U32 look_up(const uint8_t* table, U32 nibbles) {
  return as<U32>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), as<__m256i>(nibbles)));
}

FULMEN_INLINE U16 times_power_of_two(U16 mantissa, U16 exponent) {
  // The high byte of 2^e is the low byte of 2^(e - 8).
  static constexpr uint8_t kLowBytes[16] = {1, 2, 4, 8, 16, 32, 64, 128};
  const U32 power = look_up(kLowBytes, as<U32>((exponent | exponent << 8) ^ 0x0800));
  return as<U16>(_mm256_mulhi_epu16(as<__m256i>(mantissa + mantissa), as<__m256i>(power)));
}

FULMEN_INLINE U16 halve_up(U16 value) { return as<U16>(_mm256_avg_epu16(as<__m256i>(value), __m256i{})); }

FULMEN_INLINE unsigned lanes_at_least(F32 a, F32 b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }

template <class Vector>
FULMEN_INLINE void store_lanes(void* target, Vector vector, unsigned lanes) {
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetBitNumbers[lanes]));
  store(target, _mm256_permutevar8x32_epi32(as<__m256i>(vector), order));
}

FULMEN_INLINE U32 load_bytes(const void* source, int64_t count) {
  U32 vector = {};
  std::memcpy(&vector, source, count);
  return vector;
}

FULMEN_INLINE F32 load_bf16(const void* source) {
  return as<F32>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(source)), 16));
}
FULMEN_INLINE F32 load_fp16(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
FULMEN_INLINE F32 load_e4m3_over_256(const void* source) {
  return _mm256_cvtph_ps(_mm256_castsi256_si128(e4m3_as_fp16(_mm_cvtsi64_si128(load<int64_t>(source)))));
}
FULMEN_INLINE U16 load_e4m3_as_fp16(const void* source) { return as<U16>(e4m3_as_fp16(load<__m128i>(source))); }

FULMEN_INLINE void transpose(U32 (&rows)[kLanes]) {
  __m256 a[8];
  __m256 b[8];
  FULMEN_UNROLL for (int i = 0; i < 8; i += 2) {
    a[i] = _mm256_unpacklo_ps(as<F32>(rows[i]), as<F32>(rows[i + 1]));
    a[i + 1] = _mm256_unpackhi_ps(as<F32>(rows[i]), as<F32>(rows[i + 1]));
  }
  FULMEN_UNROLL for (int i = 0; i < 8; i += 4) {
    b[i] = _mm256_shuffle_ps(a[i], a[i + 2], 0x44);
    b[i + 1] = _mm256_shuffle_ps(a[i], a[i + 2], 0xEE);
    b[i + 2] = _mm256_shuffle_ps(a[i + 1], a[i + 3], 0x44);
    b[i + 3] = _mm256_shuffle_ps(a[i + 1], a[i + 3], 0xEE);
  }
  FULMEN_UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = as<U32>(_mm256_permute2f128_ps(b[i], b[i + 4], 0x20));
    rows[i + 4] = as<U32>(_mm256_permute2f128_ps(b[i], b[i + 4], 0x31));
  }
}

/// Loads pair the halves of rows, which saves the shuffles across halves.
FULMEN_INLINE void load_columns(const std::byte* const* rows, int64_t offset, U32 (&words)[kLanes]) {
  FULMEN_UNROLL for (int64_t half = 0; half < 2; ++half) {
    __m256 a[4];
    FULMEN_UNROLL for (int i = 0; i < 4; ++i) {
      a[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(load<__m128>(rows[i] + offset + 16 * half)),
                                  load<__m128>(rows[i + 4] + offset + 16 * half), 1);
    }
    const __m256 b[4] = {_mm256_unpacklo_ps(a[0], a[1]), _mm256_unpackhi_ps(a[0], a[1]), _mm256_unpacklo_ps(a[2], a[3]),
                         _mm256_unpackhi_ps(a[2], a[3])};
    FULMEN_UNROLL for (int64_t i = 0; i < 2; ++i) {
      words[4 * half + 2 * i] = as<U32>(_mm256_shuffle_ps(b[i], b[i + 2], 0x44));
      words[4 * half + 2 * i + 1] = as<U32>(_mm256_shuffle_ps(b[i], b[i + 2], 0xEE));
    }
  }
}

FULMEN_INLINE F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) {
  const F32 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const F32 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const F32 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

FULMEN_INLINE float sum_lanes(F32 vector) {
  const F32x4 half = quarter(vector, 0) + quarter(vector, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}
FULMEN_INLINE float max_lane(F32 vector) {
  const F32x4 half = _mm_max_ps(quarter(vector, 0), quarter(vector, 1));
  return std::max(std::max(half[0], half[2]), std::max(half[1], half[3]));
}

}  // namespace fulmen::FULMEN_PATH

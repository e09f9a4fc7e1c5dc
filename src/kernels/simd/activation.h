#pragma once

#include "kernels/simd/tile.h"

namespace fulmen::FULMEN_PATH {

/// e^x to about an ulp. It is exactly 1 at 0 and exactly 0 below -87, and NaN stays NaN.
FULMEN_INLINE F32 exponential(F32 x) {
  const F32 limited = min(splat<F32>(88.0F), max(splat<F32>(-88.0F), x));
  // Adding this leaves the nearest integer, plus float's exponent bias, in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const F32 biased = fma(limited, splat<F32>(1.44269504F), splat<F32>(kRounder));
  const F32 whole = biased - kRounder;
  // ln 2 in two parts, the first short enough that its product is exact.
  const F32 rest = fma(whole, splat<F32>(2.12194440e-4F), fma(whole, splat<F32>(-0.693359375F), limited));
  constexpr float kSeries[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  auto sum = splat<F32>(1.0F / 5040);
  FULMEN_UNROLL for (int i = 0; i < 7; ++i) sum = fma(sum, rest, splat<F32>(kSeries[i]));
  return sum * (x < -87.0F ? F32{} : as<F32>(as<U32>(biased) << 23));
}

inline void swiglu(float* gate, const float* up, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 g = load_floats(gate + i, count - i);
    // The exponential stops growing at 88, so a gate far below that would grow back from zero.
    const F32 silu = (g < -88.0F ? F32{} : g) / (1.0F + exponential(-g));
    store_floats(gate + i, silu * load_floats(up + i, count - i), count - i);
  }
}

}  // namespace fulmen::FULMEN_PATH

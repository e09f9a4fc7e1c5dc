#pragma once

// Quantises a query without going through its bytes. The result equals decode_key after encode_key.

namespace fulmen::FULMEN_PATH {

/// NaN counts as infinite.
FULMEN_INLINE float largest_magnitude(const float* values, int64_t count) {
  F32 largest = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = max(largest, min(magnitude(load<F32>(values + i)), splat<F32>(kInfinity)));
  }
  return max_lane(largest);
}

/// Rounds each block to codes with MantissaBits whose least normal exponent is LeastExponent.
template <int MantissaBits, int LeastExponent>
float round_blocks(const float* head, int64_t dim, int64_t block, const ScaleRule& rule, float* rounded) {
  for (int64_t first = 0; first < dim; first += block) {
    const int64_t count = std::min(block, dim - first);
    const float largest = largest_magnitude(head + first, count);
    if (largest == kInfinity) return largest;
    const int exponent = rule.exponent(largest);
    for (int64_t i = first; i < first + count; i += kLanes) {
      const F32 scaled = load<F32>(head + i) * power_of_two(-exponent);
      const F32 binade = max(as<F32>(as<I32>(scaled) & kInfinityBits), splat<F32>(power_of_two(LeastExponent)));
      // Adding this puts the code's last place at float's, so the adder rounds to nearest even.
      const F32 aligner = binade * (1.5F * power_of_two(23 - MantissaBits));
      store(rounded + i, ((scaled + aligner) - aligner) * power_of_two(exponent));
    }
  }
  return largest_magnitude(rounded, dim);
}

inline float round_head(KeyDtype dtype, const float* head, int dim, float* rounded) {
  if (dtype == KeyDtype::fp8) return round_blocks<3, -6>(head, dim, kFp8Block, kFp8Scale, rounded);
  if (dtype == KeyDtype::mxfp4) return round_blocks<1, 0>(head, dim, kMxfp4Block, kMxfp4Scale, rounded);
  for (int i = 0; i < dim; ++i) rounded[i] = dtype == KeyDtype::bf16 ? from_bf16(to_bf16(head[i])) : head[i];
  return largest_magnitude(rounded, dim);
}

}  // namespace fulmen::FULMEN_PATH

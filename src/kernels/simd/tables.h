#pragma once

// Constants for the byte shuffles.

#include <array>

#include "formats/weights.h"

namespace fulmen {

/// Entry m holds the numbers of m's set bits, a byte each.
inline constexpr std::array<int64_t, 256> kSetBitNumbers = [] {
  std::array<int64_t, 256> table{};
  for (int mask = 0; mask < 256; ++mask) {
    for (int bit = 7; bit >= 0; --bit) {
      if ((mask >> bit & 1) != 0) table[mask] = table[mask] << 8 | bit;
    }
  }
  return table;
}();

/// offset + factor * twice each e2m1 value.
constexpr std::array<uint8_t, 16> e2m1_as_bytes(int factor, int offset) {
  std::array<uint8_t, 16> bytes{};
  for (int code = 0; code < 16; ++code) bytes[code] = static_cast<uint8_t>(offset + factor * kTwiceE2m1[code]);
  return bytes;
}

/// The bytes of the bf16 that holds each e4m3 magnitude.
struct alignas(64) E4m3AsBf16 {
  uint8_t low[128];
  uint8_t high[128];
};
inline constexpr E4m3AsBf16 kE4m3AsBf16 = [] {
  E4m3AsBf16 table = {};
  for (int code = 0; code < 128; ++code) {
    const uint16_t bits = to_bf16(kE4m3Values[code]);
    table.low[code] = static_cast<uint8_t>(bits);
    table.high[code] = static_cast<uint8_t>(bits >> 8);
  }
  return table;
}();

}  // namespace fulmen

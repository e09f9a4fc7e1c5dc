#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

#include "base/fail.h"

namespace fulmen {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

/// Positions and page numbers are int32.
inline constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();
inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return value / divisor + (value % divisor > 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

inline int64_t checked_product(std::string_view what, int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail(what, " is too large: ", a, " x ", b, " overflows 64 bits");
  return product;
}

inline int64_t check_range(std::string_view what, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) fail(what, " is ", value, "; it must be between ", least, " and ", most);
  return value;
}

/// Refuses NaN too.
inline void check_number(std::string_view name, double value, double least, double most) {
  if (!(value >= least && value <= most)) fail(name, " is ", value, "; it must be between ", least, " and ", most);
}

}  // namespace fulmen

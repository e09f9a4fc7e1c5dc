#pragma once

// Times `select` against the machine's measured peak.

#include <string>
#include <vector>

#include "base/sizes.h"
#include "fulmen/context.h"
#include "fulmen/dtype.h"

namespace fulmen {

struct BenchShape {
  KeyDtype dtype = KeyDtype::fp8;
  int64_t rows = 1;
  int64_t keys = 131072;
  int64_t heads = 64;
  int64_t dim = 128;
  int64_t k = 2048;
  /// "random", or the scores' order along the keys: "tied", "ascending" or "descending".
  std::string scores = "random";
};

struct BenchResult {
  double milliseconds = 0;  ///< the median round's
  double gops = 0;          ///< 2 * rows * keys * heads * dim operations, in 10^9 a second
  std::string peak_instruction;
  bool peak_is_integer = false;
  double peak_gops = 0;
  double share_of_peak = 0;  ///< the median over rounds of the kernel's rate over the peak just beside it
  int64_t rounds = 0;
  int64_t scratch_bytes_per_thread = 0;
  double rescored_per_row = 0;
};

/// Alternates the kernel with the peak loop for about `seconds`, so that both meet the same noise.
/// mxfp4 is held against the int8 peak, and the others against the faster floating-point loop.
BenchResult bench_select(int threads, std::string_view isa, const BenchShape& shape, double seconds);

}  // namespace fulmen

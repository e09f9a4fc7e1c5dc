#pragma once

// Times a kernel between probes of the machine's two limits, so that all three meet the same noise.

#include <random>
#include <span>
#include <string>
#include <vector>

#include "base/sizes.h"
#include "fulmen/context.h"
#include "kernels/table.h"

namespace fulmen {

/// No array of a benchmark may be larger.
inline constexpr int64_t kMostBenchElements = int64_t{1} << 31;

struct Workload {
  FunctionRef<void()> run;
  double operations;                         ///< a multiply-add counts as two
  std::span<const std::byte> memory;         ///< what the bandwidth probe reads: the kernel's own data, cached or not
  double bytes;                              ///< how much of that the kernel must read
  Arithmetic arithmetic = Arithmetic::bf16;  ///< whose peak is its limit; float32's where that is higher
  int64_t calls = 1;                         ///< that one run makes
  double peak_scale = 1;                     ///< the work that one of its instructions does, over one of the probe's
  const char* peak_note = "";                ///< the reason for that, which follows the instruction's name
  double issued = 1;                         ///< the share of the operations that it does not skip
};

/// Medians over the rounds. A share is the median of each round's own ratio.
struct Measurement {
  double milliseconds = 0;  ///< of one call
  double gops = 0;
  std::string peak_instruction;
  bool peak_is_integer = false;
  double peak_gops = 0;
  double share_of_peak = 0;
  double gigabytes_per_second = 0;
  double bandwidth = 0;  ///< of a loop that only reads, in 10^9 bytes a second
  double share_of_bandwidth = 0;
  int64_t rounds = 0;
};

/// Runs at least five rounds, and about `seconds`.
Measurement measure_workload(Context& context, const Workload& workload, double seconds);

/// The median, over interleaved rounds, of `action`'s time over `baseline`'s.
double time_ratio(FunctionRef<void()> action, FunctionRef<void()> baseline, double seconds);

std::vector<float> normal_values(std::mt19937_64& random, int64_t count);

}  // namespace fulmen

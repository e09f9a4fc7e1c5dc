#include "bench/measure.h"

#include <algorithm>
#include <atomic>
#include <chrono>

namespace fulmen {
namespace {

/// Shorter calls are repeated, so that neither the clock nor a probe's aftermath shows.
constexpr double kLeastSeconds = 2e-3;
constexpr std::size_t kLeastRounds = 5;

double seconds_of(FunctionRef<void()> action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double mean_seconds(FunctionRef<void()> action) {
  double total = 0;
  int runs = 0;
  for (; total < kLeastSeconds; ++runs) total += seconds_of(action);
  return total / runs;
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

double operations_per_second(Context& context, const PeakProbe& probe) {
  constexpr int64_t kRounds = 20000;
  constexpr int64_t kTasksPerThread = 32;
  std::atomic<int64_t> operations = 0;
  const double seconds = seconds_of([&] {
    context.executor().run(kTasksPerThread * context.threads(), [&](int64_t /*task*/, int /*worker*/) {
      operations += static_cast<int64_t>(probe.run(kRounds));
    });
  });
  return static_cast<double>(operations.load()) / seconds;
}

double bytes_per_second(Context& context, std::span<const std::byte> memory) {
  constexpr int64_t kPiece = int64_t{1} << 20;
  const int64_t size = std::ssize(memory);
  const auto read_piece = [&](int64_t task, int /*worker*/) {
    context.kernels().read(memory.data() + task * kPiece, std::min(kPiece, size - task * kPiece));
  };
  return static_cast<double>(size) / mean_seconds([&] { context.executor().run(ceil_div(size, kPiece), read_piece); });
}

const PeakProbe& fastest_probe(Context& context, Arithmetic arithmetic) {
  const auto probes = context.kernels().probes;
  const PeakProbe* fastest = probes.data();
  double best = 0;
  for (int attempt = 0; attempt < 3; ++attempt) {
    for (const PeakProbe& probe : probes) {
      const double rate = probe.arithmetic == arithmetic || probe.arithmetic == Arithmetic::fp32
                              ? operations_per_second(context, probe)
                              : 0;
      if (rate > best) fastest = &probe;
      best = std::max(best, rate);
    }
  }
  return *fastest;
}

}  // namespace

Measurement measure_workload(Context& context, const Workload& workload, double seconds) {
  check_number("bench: seconds", seconds, 0, 3600);
  workload.run();
  const PeakProbe& probe = fastest_probe(context, workload.arithmetic);
  std::vector<double> times;
  std::vector<double> peaks;
  std::vector<double> bandwidths;
  std::vector<double> peak_shares;
  std::vector<double> bandwidth_shares;
  for (double spent = 0; spent < seconds || times.size() < kLeastRounds;) {
    spent += seconds_of([&] {
      peaks.push_back(workload.peak_scale * operations_per_second(context, probe));
      bandwidths.push_back(bytes_per_second(context, workload.memory));
      times.push_back(mean_seconds(workload.run));
    });
    peak_shares.push_back(workload.issued * workload.operations / times.back() / peaks.back());
    bandwidth_shares.push_back(workload.bytes / times.back() / bandwidths.back());
  }
  const double time = median(times);
  return {.milliseconds = time * 1e3 / static_cast<double>(workload.calls),
          .gops = workload.operations / time / 1e9,
          .peak_instruction = std::string(probe.instruction) + workload.peak_note,
          .peak_is_integer = probe.arithmetic == Arithmetic::int8,
          .peak_gops = median(peaks) / 1e9,
          .share_of_peak = median(peak_shares),
          .gigabytes_per_second = workload.bytes / time / 1e9,
          .bandwidth = median(bandwidths) / 1e9,
          .share_of_bandwidth = median(bandwidth_shares),
          .rounds = std::ssize(times)};
}

double time_ratio(FunctionRef<void()> action, FunctionRef<void()> baseline, double seconds) {
  std::vector<double> ratios;
  for (double spent = 0; spent < seconds || ratios.size() < kLeastRounds;) {
    spent += seconds_of([&] {
      const double base = mean_seconds(baseline);
      ratios.push_back(mean_seconds(action) / base);
    });
  }
  return median(ratios);
}

std::vector<float> normal_values(std::mt19937_64& random, int64_t count) {
  std::vector<float> values(count);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  return values;
}

}  // namespace fulmen

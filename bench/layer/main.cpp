// Times a chunk and a decode step of a one-layer latent model against caches of random rows. Filling those by running
// the prompt would take hours. Usage: fulmen_layer_bench MODEL ACTIVATIONS THREADS QUANTIZATION CONTEXT...

#include <cstdio>
#include <cstring>

#include "base/memory.h"
#include "bench/measure.h"
#include "engine/batch.h"
#include "engine/stages.h"
#include "family/latent.h"
#include "part_timer.h"
#include "work.h"

namespace fulmen {
namespace {

constexpr int64_t kChunkRows = 512;
constexpr double kSeconds = 1;

void fill_caches(const PagedCache& cache, int64_t tokens) {
  constexpr int64_t kPool = int64_t{1} << 20;
  std::mt19937_64 random(1);
  const std::vector<float> pool = normal_values(random, kPool + kMaxDim);
  for (int64_t slot = 0; slot < tokens; ++slot) {
    store_kv(cache.kv(0), {&slot, 1}, &pool[random() % kPool]);
    store_keys(cache.keys(0), {&slot, 1}, &pool[random() % kPool]);
  }
}

void time_pass(const Resolved& run, Stage& stage, PartTimer& timer, int64_t rows, int64_t context) {
  static const Buffer kUncached = [] {
    Buffer memory(int64_t{1} << 29);
    std::memset(memory.data(), 1, memory.size());
    return memory;
  }();
  ScheduledBatch work = work_of(run, rows, context);
  const std::function<void()> no_poll;
  double passes = 0;
  double seconds = 0;
  bool warm = false;
  const auto pass = [&] {
    const auto start = std::chrono::steady_clock::now();
    ChoiceRecorder recorder = stage.recorder(work, no_poll);
    stage.run(work, recorder, {}, [](const Pass& /*pass*/) {});
    if (!std::exchange(warm, true)) {
      timer.totals = {};
      return;
    }
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    ++passes;
  };
  Context probing(timer.threads());
  const Measurement limits =
      measure_workload(probing,
                       {.run = pass,
                        .memory = {kUncached.data(), static_cast<std::size_t>(kUncached.size())},
                        .arithmetic = run.precision.bf16_activations ? Arithmetic::bf16 : Arithmetic::fp32},
                       kSeconds);

  const double integer_peak = measure_workload(probing, {.run = [] {}, .arithmetic = Arithmetic::int8}, 0).peak_gops;

  const auto& model = dynamic_cast<const LatentDescription&>(run.model);
  const auto part = [&](Part which) -> PartTotals& { return timer.totals[static_cast<int>(which)]; };
  for (int64_t length = context - rows + 1; length <= context; ++length) {
    part(Part::select).operations += 2 * passes * static_cast<double>(length * model.indexer.heads * model.indexer.dim);
    part(Part::attention).operations += 2 * passes *
                                        static_cast<double>(std::min(length, model.indexer.topk) * model.heads *
                                                            (model.kv.key_dim + model.kv.value_dim));
  }
  std::printf("| %lld | %lldK | %.1f |", static_cast<long long>(rows), static_cast<long long>(context / 1024),
              1e3 * seconds / passes);
  for (const Part which : {Part::weights, Part::absorb, Part::select, Part::attention}) {
    const PartTotals& sums = part(which);
    const double peak = which == Part::weights && run.quantization ? integer_peak : limits.peak_gops;
    const double least = std::max(sums.operations / peak, sums.bytes / limits.bandwidth) / 1e9;
    std::printf(" %.1f (%.0f%%) |", 1e3 * sums.seconds / passes, 100 * least / sums.seconds);
    seconds -= sums.seconds;
  }
  std::printf(" %.1f |\n", 1e3 * seconds / passes);
  std::fflush(stdout);
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 5) fail("usage: fulmen_layer_bench MODEL ACTIVATIONS THREADS QUANTIZATION CONTEXT...");
  std::vector<int64_t> contexts;
  for (const std::string& text : std::span(arguments).subspan(4)) {
    contexts.push_back(check_range("a context", std::stoll(text), kChunkRows, kMaxIndex));
  }
  EngineSettings settings;
  settings.dtype = arguments[1];
  settings.kv_cache_dtype = "bf16";
  settings.chunked_prefill_size = kChunkRows;
  settings.threads = std::stoll(arguments[2]);
  settings.quantization = arguments[3];
  settings.context_length = std::ranges::max(contexts);
  const Setup setup(arguments[0], settings, "layer");
  const auto timer = std::make_shared<PartTimer>(setup.run.threads);
  Stages stages(arguments[0], setup, 0, timer, {}, {}, timer->kernels());
  Stage& stage = stages.main();
  fill_caches(stage.cache(), std::ranges::max(contexts));
  std::puts("| rows | context | ms | weights | absorbing queries | select | attention | the rest |");
  std::puts("|---|---|---|---|---|---|---|---|");
  for (const int64_t rows : {int64_t{1}, kChunkRows}) {
    for (const int64_t context : contexts) time_pass(setup.run, stage, *timer, rows, context);
  }
}

}  // namespace
}  // namespace fulmen

int main(int count, char** arguments) {
  try {
    fulmen::run({arguments + 1, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

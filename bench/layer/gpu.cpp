// Times a chunk and a decode step of a one-layer latent model on a GPU, against caches of random rows.
// Usage: fulmen_gpu_layer_bench MODEL EXPERTS-DEVICE CHUNK-ROWS CONTEXT...

#include <chrono>
#include <cstdio>

#include "bench/measure.h"
#include "engine/batch.h"
#include "engine/stages.h"
#include "tape.h"
#include "work.h"

namespace fulmen {
namespace {

void fill_caches(const Stage& stage, int64_t tokens) {
  constexpr int64_t kRows = 4096;
  Backend& backend = stage.runtime().device.backend;
  const KvCacheView& kv = stage.cache().kv(0);
  const KeyCacheView& keys = stage.cache().keys(0);
  std::mt19937_64 random(1);
  const int64_t count = kRows * std::max(kv.width, keys.dim) + tokens;
  const Memory values = backend.allocate(4 * count);
  const Memory slots = backend.allocate(8 * tokens);
  const std::vector<float> normals = normal_values(random, count);
  std::vector<int64_t> numbers(tokens);
  std::iota(numbers.begin(), numbers.end(), 0);
  backend.upload(values.data(), normals.data(), values.size);
  backend.upload(slots.data(), numbers.data(), slots.size);
  for (int64_t first = 0; first < tokens; first += kRows) {
    const std::span own(reinterpret_cast<const int64_t*>(slots.data()) + first, std::min(kRows, tokens - first));
    const float* rows = reinterpret_cast<const float*>(values.data()) + first / kRows;
    backend.store_kv(kv, own, rows, {});
    backend.store_keys(keys, own, rows, {});
  }
  backend.wait();
}

/// The median of five rounds. A round repeats the action, so that waiting for it costs little.
double seconds_of(Backend& backend, const std::function<void()>& action) {
  const auto round = [&](int repeats) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) action();
    backend.wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
  };
  const int repeats = static_cast<int>(std::clamp(0.01 / round(1), 1.0, 100.0));
  std::array<double, 5> times = {};
  for (double& time : times) time = round(repeats);
  std::ranges::sort(times);
  return times[2];
}

double seconds_of(Backend& backend, const TapedPart& part) {
  const auto play = [&] {
    for (const auto& call : part.calls) call();
  };
  if (part.calls.empty()) return 0;
  return seconds_of(backend, backend.records() ? backend.record(play) : play);
}

void forward(const Resolved& run, const Model& model, const Runtime& runtime, const ScheduledBatch& work) {
  const Temporaries scope(runtime);
  PassObserver nobody;
  Pass pass(runtime, run.model, StepShape::of(work.batch), nobody);
  pass.indexer_chunks = indexer_passes(work, run.indexer_pass_rows(work.indexer_chunk_size));
  pass.host_inputs.fill(work.batch);
  pass.backend.upload(pass.inputs.block, pass.host_inputs.block, pass.inputs.bytes);
  model.forward(pass);
  pass.backend.wait();
}

/// The parts work on the arrays that a real pass has left.
void print_parts(const Resolved& run, const Stage& stage, const ScheduledBatch& work) {
  const Runtime& own = stage.runtime();
  forward(run, stage.model(), own, work);
  Tape on_gpu;
  Tape on_host;
  TapingBackend gpu(own.device.backend, on_gpu);
  TapingBackend host(own.host.backend, on_host);
  forward(run, stage.model(),
          {{gpu, own.device.workspace},
           {host, own.host.workspace},
           own.pinned,
           own.index_queries,
           own.select_scratch,
           own.cache,
           own.precision},
          work);
  const bool is_decode = work.batch.rows() == std::ssize(work.batch.requests);
  for (std::size_t i = 0; i < on_gpu.size(); ++i) {
    const double seconds = seconds_of(own.device.backend, on_gpu[i]) + seconds_of(own.host.backend, on_host[i]);
    const double operations = on_gpu[i].operations + on_host[i].operations;
    const double bytes = on_gpu[i].bytes + on_host[i].bytes;
    std::printf(" %.0f", 1e6 * seconds);
    // How many experts a larger batch reads is not known here.
    const bool knows_bytes = bytes > 0 && (static_cast<LayerPart>(i) != LayerPart::experts || work.batch.rows() == 1);
    if (is_decode && knows_bytes) std::printf(" (%.0f GB/s)", bytes / seconds / 1e9);
    if (!is_decode && operations > 0) std::printf(" (%.1f TFLOP/s)", operations / seconds / 1e12);
    std::printf(" |");
  }
}

void time_step(const Resolved& run, Stage& stage, ScheduledBatch work, int64_t context) {
  const std::function<void()> no_poll;
  const double whole = seconds_of(stage.runtime().device.backend, [&] {
    ChoiceRecorder recorder = stage.recorder(work, no_poll);
    stage.run(work, recorder, {}, [](const Pass& /*pass*/) {});
  });
  std::printf("| %zu | %lld | %lld | %.0f |", work.batch.requests.size(), static_cast<long long>(work.batch.rows()),
              static_cast<long long>(context), 1e6 * whole);
  print_parts(run, stage, work);
  std::puts("");
  std::fflush(stdout);
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 4) fail("usage: fulmen_gpu_layer_bench MODEL EXPERTS-DEVICE CHUNK-ROWS CONTEXT...");
  const int64_t chunk_rows = check_range("the chunk's rows", std::stoll(arguments[2]), 2, kMaxIndex);
  std::vector<int64_t> contexts;
  for (const std::string& text : std::span(arguments).subspan(3)) {
    contexts.push_back(check_range("a context", std::stoll(text), chunk_rows, kMaxIndex));
  }
  EngineSettings settings;
  settings.device = "cuda";
  settings.experts_device = arguments[1];
  settings.chunked_prefill_size = chunk_rows;
  settings.context_length = std::ranges::max(contexts);
  settings.max_running_requests = std::min<int64_t>(chunk_rows, 128);
  const Setup setup(arguments[0], settings, "layer");
  Stages stages(arguments[0], setup, 0, make_thread_pool(0));
  Stage& stage = stages.main();
  fill_caches(stage, std::ranges::max(contexts));
  std::puts(setup.info.summary.c_str());
  std::puts(
      "| requests | rows | context | whole step, us | routed experts | attention | select | other weights | row "
      "operations |");
  std::puts("|---|---|---|---|---|---|---|---|---|");
  for (const int64_t context : contexts) {
    for (const int64_t requests : {1, 32, 128}) {
      if (requests <= setup.run.max_running)
        time_step(setup.run, stage, decode_of(setup.run, requests, context), context);
    }
    time_step(setup.run, stage, work_of(setup.run, chunk_rows, context), context);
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

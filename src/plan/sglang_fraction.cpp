#include <algorithm>
#include <cmath>

#include "base/names.h"
#include "plan/sglang.h"

namespace fulmen {
namespace {

int64_t decode_graph_batch(const Resolved& run) {
  const PlanSettings& settings = run.target.settings();
  if (const auto given = settings.deployment.cuda_graph_max_bs_decode)
    return check_range("cuda_graph_max_bs_decode", *given, 1, 1 << 20);
  if (settings.engine.max_running_requests) return run.max_running;
  const int64_t memory = run.target.gpu_memory();
  const bool few = run.parallel.tensor < 4;
  if (memory < 20 * kGiB) return 8;
  if (memory < 60 * kGiB) return few ? 128 : 160;
  return few && memory < 160 * kGiB ? 256 : 512;
}

/// One for each size of step up to `rows`. The sizes lie further apart as they grow.
int64_t prefill_graphs(int64_t rows) {
  constexpr auto kSpacings =
      std::to_array<std::array<int64_t, 2>>({{32, 4}, {256, 16}, {512, 32}, {1024, 64}, {4096, 256}, {kMaxIndex, 512}});
  int64_t graphs = 0;
  int64_t start = 0;
  for (const auto& [end, spacing] : kSpacings) {
    graphs += (std::clamp(rows, start, end) - start) / spacing;
    start = end;
  }
  return graphs;
}

/// What it sets aside for activations, for each rank's buffers, and for its CUDA graphs.
double mebibytes_aside(const Resolved& run) {
  const auto& [engine, deployment] = run.target.settings();
  const int64_t replicas = run.parallel.tensor / run.parallel.attention_tensor;
  const bool is_chunked = engine.chunked_prefill_size != -1;
  const int64_t rows =
      is_chunked ? engine.chunked_prefill_size.value_or(run.target.default_chunk_rows()) / replicas : 16384;
  const int64_t batch = decode_graph_batch(run);
  const bool decode_graphs = !engine.disable_cuda_graph && !deployment.disable_decode_cuda_graph;
  const bool has_prefill_graphs = !engine.disable_cuda_graph && !deployment.disable_prefill_cuda_graph &&
                                  run.model.cache_kind != CacheKind::compressed && run.parallel.pipeline == 1;
  const bool deepep = lower_case(deployment.moe_a2a_backend) == "deepep";

  int64_t whole = 512 + 128 * run.parallel.tensor * run.parallel.pipeline + (decode_graphs ? 2 * batch : 0);
  if (has_prefill_graphs) {
    // DeepEP's graphs end at 2,048 rows, and lack the four sizes that are no multiple of 8.
    const int64_t graphs = deepep ? prefill_graphs(2048) - 4 : prefill_graphs(is_chunked ? run.chunk_rows : 0);
    whole += run.model.cache_kind == CacheKind::latent ? 1536 : 8 * graphs;
    if (deepep) whole += 1024;
  }
  int64_t halves = 3 * std::max<int64_t>(is_chunked ? rows * replicas : rows, 2048);
  if (replicas > 1) halves += batch * replicas * (batch > 300 ? 9 : 6);
  const double aside = static_cast<double>(2 * whole + halves) / 2;
  return std::max(aside, run.target.gpu_memory() > 60 * kGiB ? 10240.0 : 0.0) + (deepep && decode_graphs ? 2048 : 0);
}

}  // namespace

double sglang_fraction(const Resolved& run) {
  const double memory = static_cast<double>(run.target.gpu_memory()) / kMiB;
  double fraction = std::nearbyint(1000 * (memory - mebibytes_aside(run)) / memory) / 1000;
  // Its rule goes by the size of the vision tower, but it does not find the size of M3's, so only the base share
  // applies.
  if (run.configured.config["vision_config"].present() && !run.target.settings().deployment.language_model_only)
    fraction *= 0.95;
  return std::max(fraction, 0.001);
}

}  // namespace fulmen

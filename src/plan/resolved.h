#pragma once

// A config and the user's settings, with every "auto" decided. The planner and the engine both read only this.

#include <filesystem>
#include <map>
#include <memory>

#include "fulmen/trace.h"
#include "model/families.h"
#include "plan/devices.h"
#include "plan/engines.h"
#include "plan/stored_weights.h"
#include "settings/speculation.h"

namespace fulmen {

struct StageWeights {
  WeightSizes sizes;
  int64_t on_gpu;
  int64_t copied;
};

struct ConfiguredModel {
  /// `path` is a config file, a folder with a config.json, or a GGUF file. If the config ties the head, the weights say
  /// whether that holds.
  ConfiguredModel(const std::filesystem::path& path, const EngineSettings& settings);
  /// The first draft layer of `trunk`, which was made with the same settings.
  ConfiguredModel(const ConfiguredModel& trunk, const EngineSettings& settings);

  Json config;
  const Family& family;
  std::unique_ptr<ModelDescription> description;
  std::filesystem::path folder;  ///< or the GGUF file: where the weights would be; empty for a config by itself
  /// What each first layer's stage takes in our engine, by the weights' headers, which are slow to read for each dtype.
  mutable std::map<int64_t, std::optional<StageWeights>> stage_weights;
  mutable std::optional<StoredWeights> stored_weights;  ///< read when it is first needed, for the same reason
};

/// What the memory that a step works in comes to.
struct Scratch {
  int64_t activations = 0;
  int64_t pinned = 0;            ///< on the host, beside a GPU
  int64_t host_activations = 0;  ///< for the experts that run there
  int64_t host_kernels = 0;
  int64_t index_queries = 0;
  int64_t select_kernel = 0;
  int64_t kernels = 0;  ///< the most that any kernel needs, `select` among them
  int64_t capture_staging = 0;
  int64_t message = 0;       ///< the largest that one pipeline stage sends to the next
  int64_t indexer_rows = 0;  ///< whose queries fit
};

struct DraftRun;

struct Resolved {
  /// A draft layer is told the `draft_rows` of its caches' format.
  Resolved(const ConfiguredModel& configured, const PlanSettings& settings, int64_t draft_rows = 0);

  /// The rows of one indexer pass, given the chunk rule's.
  [[nodiscard]] int64_t indexer_pass_rows(int64_t chunk_size) const {
    return std::min(chunk_size, scratch.indexer_rows);
  }
  /// The most that capturing rows [first, end) of one request can hold.
  [[nodiscard]] int64_t capture_bytes(int64_t first, int64_t end) const;
  [[nodiscard]] std::string kv_cache_dtype() const;
  /// What the setting calls the indexer's dtype; empty without an indexer.
  [[nodiscard]] std::string indexer_kv_dtype() const;

  [[nodiscard]] WeightPlaces places_on(Backend& backend, Executor& executor, Arena memory = {}) const {
    return {backend, executor, memory, precision.bf16_activations, devices.experts_on_host, quantization};
  }
  [[nodiscard]] WeightPlaces places_on(MeasuringBackend& backend) const {
    WeightPlaces places = places_on(backend, backend.threads());
    places.measures = true;
    return places;
  }
  /// Whether a pass's last states go to a draft layer.
  [[nodiscard]] bool hands_on_states() const { return speculation.method == DraftMethod::mtp || model.is_draft; }
  /// That rank 0 keeps of a pass for its draft layer.
  [[nodiscard]] int64_t draft_state_values() const {
    return hands_on_states() ? step_rows * model.residual_width() : 0;
  }
  /// The shape that takes the most memory.
  [[nodiscard]] StepShape largest_step() const;

  const ConfiguredModel& configured;
  const ModelDescription& model;
  Target target;
  Devices devices;
  ParallelSizes parallel;
  Speculation speculation;  ///< in our own engine
  std::optional<KvDtype> asked_kv_dtype;
  CacheFormat format;
  Precision precision;
  std::optional<WeightType> quantization;
  int threads;
  int64_t context_length;
  int64_t table_width;  ///< the most pages of one request
  int64_t max_running;
  int64_t chunk_rows;  ///< prompt tokens in a step
  int64_t step_rows;   ///< all tokens in a step
  int64_t indexer_max_chunk_size;
  bool updates_weights;
  bool captures_selections;
  bool captures_experts;
  TraceShape trace_shape;    ///< of all that the model chooses
  TraceShape capture_shape;  ///< of what is recorded; the experts come with either setting, as replay needs them
  Scratch scratch;
  std::shared_ptr<const DraftRun> draft;  ///< the draft layer or draft model, which runs on rank 0
};

/// A remedy in both spellings: "page_size to 4 (--page-size 4)".
std::string set_to(std::string name, int64_t value);

inline constexpr std::string_view kDerivedIsSlow =
    "index_topk without an indexer derives one for analysis, and will not be faster than dense attention; for speed, "
    "run `fulmen train-indexer`";

/// Rows whose logits exist at once.
inline constexpr int64_t kLogitRows = 96;

}  // namespace fulmen

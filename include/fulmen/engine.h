#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "fulmen/request.h"
#include "fulmen/settings.h"

namespace fulmen {

/// What an engine runs, with every "auto" resolved.
struct EngineInfo {
  std::string model_type;
  std::string isa;
  std::string dtype;
  std::string kv_cache_dtype;
  std::string indexer_kv_dtype;  ///< empty without an indexer
  int threads = 0;
  std::int64_t vocab_size = 0;
  std::int64_t context_length = 0;
  std::int64_t max_total_tokens = 0;
  std::int64_t bytes_per_token = 0;  ///< both caches
  std::int64_t indexer_bytes_per_token = 0;
  std::int64_t selecting_layers = 0;  ///< that attend by a selection, their own or a shared one
  std::int64_t index_topk = 0;
  std::int64_t index_keep_first = 0;
  std::int64_t index_window = 0;
  std::int64_t expert_layers = 0;
  std::int64_t experts_per_token = 0;
  bool captures_indexer_topk = false;
};

struct EngineStats {
  std::int64_t nan_scores = 0;  ///< indexer scores that were NaN, and so not selected
  std::int64_t free_pages = 0;
  std::int64_t total_pages = 0;
};

/// Reads only config.json, and throws if the engine could not run that model with these settings.
void check_model_config(const std::filesystem::path& folder, const EngineSettings& settings = {});

/// Generates from token ids. A request's logits never depend on the chunk size, the page size, the threads or the
/// other requests. One caller at a time.
class Engine {
 public:
  using RequestId = std::int64_t;

  /// `folder` holds a Hugging Face checkpoint.
  explicit Engine(const std::filesystem::path& folder, const EngineSettings& settings = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// Queues a request, or refuses one that could never run.
  RequestId submit(Request request);
  /// Runs one forward pass over the queue; returns false if it was empty. Each request gains at most one token.
  /// `poll` is called between sublayers and may throw to stop the pass, which a later step then repeats.
  /// It may not call step or release.
  bool step(const std::function<void()>& poll = {});
  [[nodiscard]] const Output& output(RequestId id) const;
  /// Forgets a request, running or not, and frees its pages.
  Output release(RequestId id);

  /// Submits, steps until the request ends, and releases it.
  Output generate(Request request);

  [[nodiscard]] const EngineInfo& info() const;
  [[nodiscard]] EngineStats stats() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace fulmen

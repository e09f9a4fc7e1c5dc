#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fulmen/plan.h"
#include "fulmen/ranks.h"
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
  std::int64_t layers = 0;
  std::int64_t vocab_size = 0;
  std::int64_t context_length = 0;
  std::int64_t max_total_tokens = 0;
  std::int64_t bytes_per_token = 0;  ///< both caches
  std::int64_t indexer_bytes_per_token = 0;
  std::int64_t selecting_layers = 0;  ///< that attend by a selection, their own or a shared one
  std::int64_t index_heads = 0;
  std::int64_t index_dim = 0;
  std::int64_t index_groups = 1;  ///< lists of index_topk in a layer's selection
  std::string index_unit;         ///< what an index counts: a token, an entry or a block
  std::int64_t index_unit_size = 1;
  std::int64_t index_topk = 0;
  std::int64_t index_keep_first = 0;
  std::int64_t index_window = 0;
  std::int64_t expert_layers = 0;
  std::int64_t experts_per_token = 0;
  bool captures_indexer_topk = false;
  bool captures_routed_experts = false;
  std::int64_t max_reply_bytes = 0;  ///< a quarter of the machine's memory
  std::string summary;               ///< the line that opens the log
  std::string device;                ///< "cpu", or as in "cuda:0"
  std::string experts_device;        ///< empty without routed experts
  std::vector<std::int64_t> eos_token_ids = {};
};

struct EngineStats {
  std::int64_t nan_scores = 0;  ///< indexer scores that were NaN, and so not selected
  std::int64_t free_pages = 0;  ///< or evictable
  std::int64_t total_pages = 0;
  std::int64_t cached_pages = 0;
  std::int64_t free_slots = 0;  ///< of per-request state; or evictable
  std::int64_t total_slots = 0;
  std::int64_t running_requests = 0;
  std::int64_t waiting_requests = 0;
  std::int64_t capture_bytes = 0;  ///< that cached pages hold, and that running requests may come to
  // Counted since the start.
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t preemptions = 0;
  std::int64_t restored_tokens = 0;  ///< read from prefix_cache_dir
  std::int64_t verify_steps = 0;     ///< as in Output
  std::int64_t draft_tokens = 0;
  std::int64_t accepted_tokens = 0;
  std::int64_t pipeline_sent_bytes = 0;  ///< by this rank, to the next
  std::int64_t pipeline_received_bytes = 0;
  // Of the latest step with prompt tokens in it.
  std::int64_t indexer_chunk_size = 0;  ///< by select_indexer_chunk_size
  std::int64_t indexer_pass_rows = 0;   ///< the most that a pass really took
  std::int64_t indexer_passes = 0;      ///< in each layer that owns an indexer
  // Since the start, on this rank.
  std::int64_t peak_activation_bytes = 0;  ///< the most that a step has used of the plan's activations
  std::int64_t graph_steps = 0;            ///< that ran as CUDA graphs
};

/// A block of memory that the engine has allocated. Its name is that of an item of the plan, on either device.
struct Allocation {
  std::string name;
  std::int64_t bytes = 0;
};

enum class LogLevel : std::uint8_t { info, warning };
using LogSink = std::function<void(LogLevel level, const std::string& line)>;

/// The weights that are done, of those that the setting `quantization` applies to.
using LoadProgress = std::function<void(std::int64_t done, std::int64_t total)>;

struct EngineOptions {
  LogSink log;                   ///< if empty, warnings go to standard error
  std::string model_name;        ///< for traces; if empty, the folder
  std::shared_ptr<Ranks> ranks;  ///< for a pipeline_parallel_size above 1; if empty, the engine joins them itself
  /// The memory nodes are read from /sys and /proc under this.
  std::filesystem::path system_root = "/";
  LoadProgress on_quantise = {};  ///< on the calling thread; throwing abandons the load
};

/// Reads only config.json or the headers, and throws if the engine could not run that model with these settings.
EngineInfo check_model_config(const std::filesystem::path& folder, const EngineSettings& settings = {});

/// Under the name that the checkpoint or transformers gives it. The engine makes its own copy.
struct NamedTensor {
  std::string name;
  std::string dtype;  ///< as safetensors spells it: "BF16", "F32", ...
  std::vector<std::int64_t> shape;
  std::span<const std::byte> bytes;
};

class Sequence;

/// A request that has passed every check, and is not yet queued. It must not outlive its engine.
class CheckedRequest {
 public:
  CheckedRequest(CheckedRequest&&) noexcept;
  CheckedRequest& operator=(CheckedRequest&&) noexcept;
  ~CheckedRequest();

  /// Its max_new_tokens, or as many as the context leaves.
  [[nodiscard]] std::int64_t most_new_tokens() const;
  /// The most that its compressed capture takes with a reply of that length.
  [[nodiscard]] std::int64_t capture_bytes(std::int64_t new_tokens) const;

 private:
  friend class Engine;
  explicit CheckedRequest(std::unique_ptr<Sequence> sequence);
  [[nodiscard]] const Sequence& sequence() const;

  std::unique_ptr<Sequence> sequence_;
};

/// Generates from token ids. A request's logits never depend on the chunk size, the page size, the threads, the
/// other requests, the prefix cache or a preemption. One caller at a time.
class Engine {
 public:
  using RequestId = std::int64_t;

  /// `folder` holds a Hugging Face checkpoint.
  explicit Engine(const std::filesystem::path& folder, const EngineSettings& settings = {}, EngineOptions options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// Queues a request, or refuses one that could never run.
  RequestId submit(Request request);
  /// The same in two parts. Any thread may check a request, even during a step.
  [[nodiscard]] CheckedRequest check(Request request) const;
  RequestId submit(CheckedRequest request);
  /// Runs one forward pass over the queue; returns false if it was empty. Each request gains at most one token,
  /// and any that were drafted rightly.
  /// `poll` is called between sublayers and may throw to stop the pass, which a later step then repeats.
  /// It may not call step or release. A failed allocation either stops the pass like that, or aborts the one request
  /// that needed it.
  /// In a pipeline, a step starts passes until each rank has one, and ends the oldest.
  bool step(const std::function<void()>& poll = {});
  /// The requests whose output the latest step has added to, even if it then threw.
  [[nodiscard]] const std::vector<RequestId>& advanced() const;
  [[nodiscard]] const Output& output(RequestId id) const;
  /// Moves the log-probabilities so far out of a request's output.
  Logprobs take_logprobs(RequestId id);
  /// Forgets a request, running or not, and frees its pages. A caller that ends a reply inside a step's tokens, as at a
  /// stop string, says how many to keep.
  Output release(RequestId id, std::optional<std::int64_t> kept_tokens = {});

  /// In a pipeline, every rank makes an engine, and only rank 0 takes requests. The others call this, which returns
  /// when rank 0's ranks are closed and throws if the job fails.
  void follow(const std::function<void()>& poll = {});
  [[nodiscard]] int rank() const;

  /// Submits, steps until the request ends, and releases it.
  Output generate(Request request);

  /// Needs the setting enable_weight_updates. Replaces all weights by those of a checkpoint with the same architecture,
  /// or some by named tensors. If it throws, nothing has changed. Otherwise the prefix cache is emptied, and requests
  /// that have a token or a capture from the old weights are aborted. Without a `version` the name stays.
  void update_weights(const std::filesystem::path& folder, const std::optional<std::string>& version = {});
  void update_weights(std::span<const NamedTensor> tensors, const std::optional<std::string>& version = {});

  /// Empties the prefix cache in memory. Returns false, and does nothing, while there are requests that have not
  /// finished.
  bool flush_cache();
  /// Empties it in any case: running requests give up their pages, and compute them again in later steps.
  void retract();
  /// Weights are mapped from their files. Once one of those has been written to, this throws, and so does every submit
  /// and step: no token comes from changed weights. Any thread may call it.
  void check_weights() const;

  [[nodiscard]] const EngineInfo& info() const;
  /// With every "auto" resolved, except the budgets that were not given.
  [[nodiscard]] const EngineSettings& settings() const;
  [[nodiscard]] const MemoryPlan& plan() const;
  [[nodiscard]] std::vector<Allocation> allocations() const;
  [[nodiscard]] EngineStats stats() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace fulmen

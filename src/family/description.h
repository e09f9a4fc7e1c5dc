#pragma once

// A config.json, read into what the cache, the scheduler and a forward pass need. Only forward passes see a
// family's own subclass.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/json.h"
#include "family/rope_spec.h"
#include "fulmen/dtype.h"

namespace fulmen {

/// Bounds on a config's figures, far above any published model's.
inline constexpr int64_t kMaxWidth = int64_t{1} << 20;
inline constexpr int64_t kMaxLayers = 4096;
inline constexpr int64_t kMaxTopK = int64_t{1} << 20;
inline constexpr int64_t kMaxContext = int64_t{1} << 30;

enum class IndexerRole : uint8_t { none, owner, sharer };

struct LayerSpec {
  int64_t kv_width = 0;  ///< values in a row of the attention cache
  IndexerRole indexer = IndexerRole::none;
  bool has_experts = false;
};

struct IndexerSpec {
  int64_t heads = 0;
  int64_t dim = 0;
  int64_t topk = 0;
  int64_t keep_first = 0;
  int64_t keep_last = 0;
  KeyDtype default_dtype = KeyDtype::fp8;
  bool rotates_when_quantised = false;
};

struct ExpertSpec {
  int64_t count = 0;
  int64_t per_token = 0;
  int64_t groups = 1;
  int64_t groups_per_token = 1;
  int64_t width = 0;
  int64_t shared_width = 0;
  bool normalise = true;
  float scaling = 1;
};

/// The user's say in the selection.
struct IndexerOverrides {
  std::optional<int64_t> topk;
  std::optional<int64_t> keep_first;
  std::optional<int64_t> keep_last;
};

struct ModelDescription {
  /// Reads the keys that all families share.
  explicit ModelDescription(const Json& config);
  virtual ~ModelDescription() = default;

  /// What context_length may be raised to. Qwen's users add YaRN and leave max_position_embeddings as it was.
  [[nodiscard]] int64_t longest_context() const;
  [[nodiscard]] int64_t selecting_layers() const;
  [[nodiscard]] int64_t expert_layers() const;

  std::string model_type;
  int64_t vocab_size;
  int64_t hidden_size;
  int64_t mlp_width;
  int64_t heads;
  int64_t max_context;
  float norm_eps;
  bool tied_head;
  bool mlp_bias = false;
  Fp8Blocks fp8_blocks;
  RopeSpec rope;
  IndexerSpec indexer;
  ExpertSpec experts;
  std::vector<LayerSpec> layers;

 protected:
  /// Lays the overrides over the family's own figures, and checks the result.
  void override_indexer(const IndexerOverrides& overrides);
};

/// Refuses a key that is present with any value but the one that fulmen implements.
void require_text(const Json& key, const std::string& supported);
/// A list with one entry for each layer. Entries after those belong to draft layers.
std::vector<Json> per_layer(const Json& key, std::size_t layers);

}  // namespace fulmen

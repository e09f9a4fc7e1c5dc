#pragma once

// A config.json, read into what the cache, the scheduler and a forward pass need. Only forward passes see a
// family's own subclass.

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "family/config.h"
#include "family/rope_spec.h"
#include "family/trained_indexer.h"
#include "family/weight_sizes.h"
#include "formulas/elementwise.h"
#include "formulas/routing.h"
#include "fulmen/attention.h"
#include "fulmen/dtype.h"

namespace fulmen {

/// Bounds on a config's figures, far above any published model's.
inline constexpr int64_t kMaxWidth = int64_t{1} << 20;
inline constexpr int64_t kMaxLayers = 4096;
inline constexpr int64_t kMaxTopK = int64_t{1} << 20;
inline constexpr int64_t kMaxContext = int64_t{1} << 30;

enum class IndexerRole : uint8_t { none, owner, sharer };

/// What an attention cache holds: keys and values by head, one latent, or V4's entries.
enum class CacheKind : uint8_t { grouped, latent, compressed };

struct LayerSpec {
  IndexerRole indexer = IndexerRole::none;
  bool has_experts = false;
  bool routes_by_hash = false;
  int64_t compression = 1;  ///< tokens in a row of its caches; 0 if it has only a window
  int64_t window = 0;       ///< rows of the attention cache that each request holds besides
  int64_t state_rows = 0;   ///< latest tokens for which each request also holds `state_width` floats
  int64_t state_width = 0;

  bool operator==(const LayerSpec&) const = default;
};

/// The layers of one pipeline stage, or of the whole model.
struct LayerRange {
  int64_t first = 0;
  int64_t end = 0;
};

struct IndexerSpec {
  int64_t heads = 0;
  int64_t dim = 0;
  int64_t topk = 0;
  int64_t keep_first = 0;
  int64_t keep_last = 0;
  int64_t compression = 1;  ///< tokens in a key
  int64_t block_size = 0;   ///< as in SelectParams
  KeyDtype default_dtype = KeyDtype::fp8;
  KeyDtype fp8_dtype = KeyDtype::fp8;  ///< what the setting's "fp8" means here
  bool rotates_when_quantised = false;

  /// Tokens in what it selects.
  [[nodiscard]] int64_t unit() const { return std::max(block_size, compression); }
  [[nodiscard]] int64_t groups() const { return block_size > 0 ? heads : 1; }
  [[nodiscard]] int64_t selection_width() const { return groups() * topk; }
};

/// Gate, up and down.
using MlpNames = std::array<std::string_view, 3>;
inline constexpr MlpNames kProjections = {"gate_proj", "up_proj", "down_proj"};
inline constexpr MlpNames kNumberedMatrices = {"w1", "w3", "w2"};

/// Where the families' checkpoints differ in the parts that they share.
struct TensorNames {
  std::string prefix;
  std::string embedding = "model.embed_tokens";
  std::string head = "lm_head";
  std::string experts = "mlp";
  std::string router_bias = "gate.e_score_correction_bias";
  MlpNames routed = kProjections;
  MlpNames shared = kProjections;
  std::span<const Renaming> renamings = {};  ///< from the names of transformers' modules
  std::vector<std::string> skipped = {};     ///< how the bare names of parts that never run begin
  bool drafts_follow_layers = false;         ///< whether draft layers are numbered on from the model's own
  std::string draft = {};                    ///< the first draft layer's module
  std::string draft_block = {};              ///< within that, as is the next
  std::string draft_norm = {};
};

/// The user's say in the selection.
struct IndexerOverrides {
  std::optional<int64_t> topk;
  std::optional<int64_t> keep_first;
  std::optional<int64_t> keep_last;
  std::shared_ptr<const TrainedIndexer> trained = {};
};

struct ModelDescription {
  /// Reads the keys that all families share. `config` is the language model's part of `root`.
  ModelDescription(const Json& root, const Config& config);
  virtual ~ModelDescription() = default;

  /// What context_length may be raised to. Qwen's users add YaRN and leave max_position_embeddings as it was.
  [[nodiscard]] int64_t longest_context() const;
  [[nodiscard]] int64_t selecting_layers() const;
  [[nodiscard]] int64_t expert_layers() const;
  /// The width of the selection that `layer` or a later one takes from a layer before it; 0 if none does.
  [[nodiscard]] int64_t shared_selection_width(int64_t layer) const;

  /// The values that each layer hands to the next, for each token.
  [[nodiscard]] virtual int64_t residual_width() const { return hidden_size; }

  /// Draft layers are numbered on from the model's own.
  [[nodiscard]] const LayerSpec& layer(int64_t index) const;
  [[nodiscard]] bool needs_head(LayerRange range) const { return range.end >= std::ssize(layers); }
  [[nodiscard]] bool needs_embedding(LayerRange range) const {
    return range.first == 0 || range.end > std::ssize(layers);
  }
  /// What a draft layer has besides a layer's own. It shares the model's embedding and head.
  virtual void add_draft_weights(WeightSizes& sizes) const;
  /// Makes this the description of its first draft layer alone.
  void keep_only_draft();
  /// Names what a forward pass would do differently with the other's config; empty if nothing.
  [[nodiscard]] std::string_view difference(const ModelDescription& other) const;

  std::string model_type;
  int64_t vocab_size;
  int64_t hidden_size;
  int64_t mlp_width = 0;
  int64_t heads;
  int64_t max_context;
  float norm_eps;
  bool tied_head;          ///< whether one table may serve as embedding and head
  bool cut_short = false;  ///< whether the user chose the number of layers
  bool mlp_bias = false;   ///< in every MLP but the routed experts
  float norm_offset = 0;   ///< added to every norm's weight
  Activation activation;
  TensorNames names;
  WeightStorage storage;
  CacheKind cache_kind = CacheKind::grouped;
  KvLayout kv;
  int64_t kv_rope_dim = 0;  ///< as in KvCacheView
  RopeSpec rope;
  IndexerSpec indexer;
  std::shared_ptr<const TrainedIndexer> trained_indexer;  ///< that a dense model was given
  bool derives_indexer = false;
  ExpertSpec experts;
  std::vector<int64_t> eos_tokens;  ///< those in config.json
  std::vector<LayerSpec> layers;
  std::optional<LayerSpec> draft;  ///< an MTP layer, in the families that have them
  int64_t draft_layers;            ///< that the checkpoint comes with
  bool is_draft = false;
  bool draft_shares_selection = false;  ///< whether a draft layer's later steps take the first one's
  bool drafts_from_residual = false;    ///< whether a draft layer's next step takes its output before the norm

 protected:
  /// Lays the overrides over the family's own figures, and checks the result.
  void override_indexer(const IndexerOverrides& overrides);
};

/// Refuses a key that is present with any value but the one that fulmen implements.
void require_text(const Json& key, const std::string& supported);
void require_flag(const Json& key, bool supported);
/// Refuses any hidden_act but SiLU.
void require_silu(const Json& key);
/// An entry of layer_types, under its present name.
std::string read_layer_type(const Json& entry);
/// Whether a key has the second of the two values that fulmen implements.
bool read_choice(const Json& key, std::string_view no, std::string_view yes);
/// Refuses a key that is in use, is named like a part of sparse attention, and is not among the `known`. Newer
/// relatives add such keys, and would run wrongly without them.
void refuse_unknown_keys(const Json& config, std::initializer_list<std::string_view> known);
/// Appends the object's eos_token_id, which is a number or a list.
void read_eos_tokens(const Json& source, std::vector<int64_t>& tokens);
/// A list with one entry for each layer. Entries after those belong to draft layers.
std::vector<Json> per_layer(const Json& key, std::size_t layers);

}  // namespace fulmen

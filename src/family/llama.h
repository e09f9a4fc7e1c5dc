#pragma once

#include "family/description.h"

namespace fulmen {

/// Llama and its relatives: grouped-query attention, dense unless it is given a trained indexer, or index_topk asks for
/// a derived one.
struct LlamaDescription : ModelDescription {
  LlamaDescription(const Json& config, const IndexerOverrides& overrides);

  int64_t kv_heads;
  int64_t head_dim;
  bool qkv_bias = false;
  bool output_bias = false;
  RopePairing pairing = RopePairing::halves;
  bool head_norms = false;

 protected:
  /// Reads what the relatives have in common.
  LlamaDescription(const Config& config, const IndexerOverrides& overrides);

 private:
  void take_indexer(const IndexerOverrides& overrides);
  void derive_indexer(int64_t topk, const IndexerOverrides& overrides);
};

struct Qwen2Description : LlamaDescription {
  Qwen2Description(const Json& config, const IndexerOverrides& overrides);
};

struct Qwen3Description : LlamaDescription {
  Qwen3Description(const Json& config, const IndexerOverrides& overrides);
};

}  // namespace fulmen

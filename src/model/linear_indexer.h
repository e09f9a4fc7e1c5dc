#pragma once

#include "family/llama.h"
#include "model/linear.h"

namespace fulmen {

/// One layer of a TrainedIndexer. Its key, queries and head weights are linear in attention's own, after RoPE.
class LinearIndexer {
 public:
  LinearIndexer(const LlamaDescription& model, WeightLoader& weights, int64_t layer);

  void select(const Pass& pass, const Tensor& queries, const Tensor& keys) const;

 private:
  const IndexerSpec& spec_;
  int64_t layer_;
  Linear keys_;
  Linear queries_;
  Linear head_weights_;
};

/// Throws unless these layers have the weights that the model's indexer was trained on, or a quantised form of them.
void check_indexer_belongs(const ModelDescription& model, const Checkpoint& checkpoint, LayerRange layers,
                           Executor& threads);

}  // namespace fulmen

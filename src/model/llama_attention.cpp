#include "model/llama_attention.h"

#include <cmath>
#include <optional>

#include "model/attend.h"
#include "model/derived_indexer.h"
#include "model/linear_indexer.h"
#include "model/norm.h"

namespace fulmen {
namespace {

class LlamaAttention final : public Sublayer {
 public:
  LlamaAttention(const LlamaDescription& model, WeightLoader& weights, const std::string& module, int64_t layer)
      : model_(model), layer_(layer) {
    const int64_t hidden = model.hidden_size;
    const int64_t dim = model.head_dim;
    query_ = weights.linear(module + ".q_proj", model.heads * dim, hidden, {Split::heads}, model.qkv_bias);
    key_ = weights.linear(module + ".k_proj", model.kv_heads * dim, hidden, {Split::kv_heads}, model.qkv_bias);
    value_ = weights.linear(module + ".v_proj", model.kv_heads * dim, hidden, {Split::kv_heads}, model.qkv_bias);
    output_ = weights.linear(module + ".o_proj", hidden, model.heads * dim, {Split::heads}, model.output_bias);
    if (model.head_norms) {
      query_norm_ = Norm::load(weights, module + ".q_norm", dim);
      key_norm_ = Norm::load(weights, module + ".k_norm", dim);
    }
    if (model.trained_indexer && model.layers[layer].indexer == IndexerRole::owner)
      indexer_.emplace(model, weights, layer);
  }

  void forward(const Pass& pass, const Rope& rope, const Tensor& x, const Tensor& out) const override {
    const KvLayout& layout = model_.kv;
    const CacheIndices tokens = pass.inputs.of_tokens();
    const Tensor queries = pass.temporary(model_.heads * model_.head_dim);
    const Tensor kv = pass.temporary(layout.width());
    const Tensor keys = kv.columns(0, layout.value_offset);
    project(pass, {query_(x, queries), key_(x, keys), value_(x, kv.columns(keys.width, keys.width))});
    if (model_.head_norms) {
      query_norm_.apply(pass, queries);
      key_norm_.apply(pass, keys);
    }
    rope.rotate(queries, model_.heads, {model_.pairing});
    rope.rotate(keys, model_.kv_heads, {model_.pairing});
    store_kv(pass, pass.cache.kv(layer_), tokens.slots, kv);

    const Tensor mixed = pass.temporary(queries.width);
    const float scale = 1 / std::sqrt(static_cast<float>(model_.head_dim));
    const AttentionParams attention = attention_params(pass, layer_, tokens, layout, queries, scale, mixed);
    if (indexer_) indexer_->select(pass, queries, keys);
    if (model_.derives_indexer) select_derived(pass, layer_, model_.indexer, attention, queries, keys);
    attend_selected(pass, model_, layer_, attention);
    round_and_project(pass, output_(mixed, out));
  }

 private:
  const LlamaDescription& model_;
  int64_t layer_;
  Linear query_;
  Linear key_;
  Linear value_;
  Linear output_;
  Norm query_norm_;
  Norm key_norm_;
  std::optional<LinearIndexer> indexer_;
};

}  // namespace

std::unique_ptr<Sublayer> load_attention(const LlamaDescription& model, WeightLoader& weights,
                                         const std::string& module, int64_t layer) {
  return std::make_unique<LlamaAttention>(model, weights, module, layer);
}

}  // namespace fulmen

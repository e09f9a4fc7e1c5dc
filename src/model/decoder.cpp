#include "model/decoder.h"

#include "model/experts.h"

namespace fulmen {
namespace {

std::unique_ptr<Sublayer> load_feed_forward(WeightLoader& weights, const std::string& block, const LayerSpec& layer) {
  const ModelDescription& model = weights.model();
  if (layer.has_experts) return std::make_unique<Experts>(weights, concat(block, ".", model.names.experts), layer);
  return std::make_unique<Mlp>(weights, block + ".mlp", model.mlp_width, kProjections);
}

}  // namespace

Decoder::Decoder(WeightLoader& weights, LayerRange layers, AttentionLoader load_attention)
    : rope_(weights, weights.model().rope) {
  const ModelDescription& model = weights.model();
  const auto norm = [&](const std::string& module) { return Norm::load(weights, module, model.hidden_size); };
  if (model.needs_embedding(layers)) embedding_ = weights.embedding();
  const TensorNames& names = model.names;
  if (model.is_draft) {
    draft_input_.emplace(weights);
    hands_on_residual_ = model.drafts_from_residual;
  }
  if (model.needs_head(layers)) {
    head_ = weights.head();
    final_norm_ = norm(model.is_draft ? names.draft + names.draft_norm : names.prefix + "model.norm");
  }
  for (int64_t layer = layers.first; layer < layers.end; ++layer) {
    const std::string block =
        model.is_draft ? names.draft + names.draft_block : concat(names.prefix, "model.layers.", layer);
    stack_.push_back({norm(block + ".input_layernorm"), load_attention(block + ".self_attn", layer)});
    stack_.push_back(
        {norm(block + ".post_attention_layernorm"), load_feed_forward(weights, block, model.layer(layer))});
  }
}

void Decoder::forward(const Pass& pass) const {
  const Temporaries scope(pass);
  const Rope rope = rope_.at(pass);
  const Tensor& h = pass.residual;
  const Tensor& x = pass.hidden;
  const Tensor update = pass.temporary(h.width);
  if (embedding_ && draft_input_) draft_input_->apply(pass, *embedding_);
  if (embedding_ && !draft_input_) pass.backend.embed(*embedding_, pass.inputs.tokens, h);
  for (const Residual& residual : stack_) {
    const Temporaries sublayer_scope(pass);
    residual.norm.prepare(pass, h, x);
    residual.body->forward(pass, rope, x, update);
    pass.backend.run(AddRows{h, update});
  }
  if (final_norm_) final_norm_->prepare(pass, h, x);
}

}  // namespace fulmen

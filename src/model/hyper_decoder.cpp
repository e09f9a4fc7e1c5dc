#include "model/hyper_decoder.h"

#include "model/compressed_attention.h"
#include "model/experts.h"

namespace fulmen {

HyperDecoder::HyperDecoder(const DeepSeekV4Description& model, WeightLoader& weights, LayerRange layers)
    : plain_rope_(weights, model.rope), compressed_rope_(weights, model.compressed_rope) {
  if (model.needs_embedding(layers)) embedding_ = weights.embedding();
  if (model.is_draft) draft_input_.emplace(weights);
  const std::string own = model.is_draft ? model.names.draft + "." : "";
  if (model.needs_head(layers)) {
    final_mixer_.emplace(model, weights, own + "hc_head", StreamMixer::Role::before_head);
    final_norm_ = Norm::load(weights, own + "norm", model.hidden_size);
    head_ = weights.head();
  }
  for (int64_t layer = layers.first; layer < layers.end; ++layer) {
    const std::string block = model.is_draft ? own : concat("layers.", layer, ".");
    const auto add = [&](std::string_view name, std::unique_ptr<Sublayer> body) {
      StreamMixer mixer(model, weights, concat(block, "hc_", name), StreamMixer::Role::around_sublayer);
      const Norm norm = Norm::load(weights, concat(block, name, "_norm"), model.hidden_size);
      stack_.push_back({std::move(mixer), norm, std::move(body), model.layer(layer).compression > 0});
    };
    add("attn", load_attention(model, weights, block + "attn", layer, compressed_rope_));
    add("ffn", std::make_unique<Experts>(weights, block + model.names.experts, model.layer(layer)));
  }
}

void HyperDecoder::forward(const Pass& pass) const {
  const Temporaries scope(pass);
  const Rope plain_rope = plain_rope_.at(pass);
  const Rope compressed_rope = compressed_rope_.at(pass);
  const Tensor& x = pass.hidden;
  const Tensor y = pass.temporary(x.width);
  // A layer has two sublayers, so it leaves the streams where it found them.
  Tensor streams = pass.residual;
  Tensor next = pass.temporary(streams.width);
  if (embedding_ && draft_input_) draft_input_->apply(pass, *embedding_);
  if (embedding_ && !draft_input_) pass.backend.embed(*embedding_, pass.inputs.tokens, streams);
  for (const Residual& residual : stack_) {
    const Temporaries sublayer_scope(pass);
    const Tensor mix = residual.mixer.read(pass, streams, x);
    residual.norm.prepare(pass, x, x);
    residual.body->forward(pass, residual.compresses ? compressed_rope : plain_rope, x, y);
    pass.backend.run(WriteStreams{streams, mix, y, next});
    std::swap(streams, next);
  }
  if (!final_mixer_) return;
  final_mixer_->read(pass, streams, x);
  final_norm_.prepare(pass, x, x);
}

}  // namespace fulmen

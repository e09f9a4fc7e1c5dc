#include "model/draft_input.h"

namespace fulmen {

DraftInput::DraftInput(WeightLoader& weights)
    : hidden_(weights.model().hidden_size),
      has_streams_(weights.model().cache_kind == CacheKind::compressed),
      zeros_(weights.zeros(hidden_)),
      token_norm_(Norm::load(weights, weights.model().names.draft + ".enorm", hidden_)),
      state_norm_(Norm::load(weights, weights.model().names.draft + ".hnorm", hidden_)) {
  const std::string& module = weights.model().names.draft;
  if (has_streams_) {
    state_projection_ = weights.linear(module + ".h_proj", hidden_, hidden_);
    token_projection_ = weights.linear(module + ".e_proj", hidden_, hidden_);
  } else {
    state_projection_ = weights.linear(module + ".eh_proj", hidden_, 2 * hidden_, kUnquantised);
  }
}

void DraftInput::apply(const Pass& pass, const Matrix& embedding) const {
  const Temporaries scope(pass);
  const Tensor& h = pass.residual;
  const Tensor e = pass.temporary(hidden_);
  pass.backend.embed(embedding, pass.inputs.tokens, e);
  // As in vLLM, position 0 gets no token.
  pass.backend.run(CopyRows{e.data, 4 * hidden_, zeros_, 0, pass.inputs.first_positions, e.rows, 4 * hidden_});
  if (!has_streams_) {
    const Tensor both = pass.temporary(2 * hidden_);
    token_norm_.prepare(pass, e, both.columns(0, hidden_));
    state_norm_.prepare(pass, h, both.columns(hidden_, hidden_));
    return project(pass, {state_projection_(both, h)});
  }
  const Tensor streams = {h.data, h.rows * h.width / hidden_, hidden_, hidden_};
  const Tensor normalised = pass.workspace.tensor(streams.rows, hidden_);
  const Tensor projected = pass.temporary(hidden_);
  token_norm_.prepare(pass, e, e);
  state_norm_.prepare(pass, streams, normalised);
  project(pass, {state_projection_(normalised, streams)});
  project(pass, {token_projection_(e, projected)});
  for (int64_t column = 0; column < h.width; column += hidden_)
    pass.backend.run(AddRows{h.columns(column, hidden_), projected});
}

}  // namespace fulmen

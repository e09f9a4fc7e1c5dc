#pragma once

#include "model/linear.h"
#include "model/norm.h"

namespace fulmen {

/// What a draft (MTP) layer starts from: the model's state after each token, and the embedding of the token after that.
class DraftInput {
 public:
  explicit DraftInput(WeightLoader& weights);

  /// Turns the states in pass.residual into the layer's input. The pass's tokens are the following ones.
  void apply(const Pass& pass, const Matrix& embedding) const;

 private:
  int64_t hidden_;
  bool has_streams_;
  const float* zeros_;
  Norm token_norm_;
  Norm state_norm_;
  Linear state_projection_;  ///< without streams, of the token and the state side by side
  Linear token_projection_;
};

}  // namespace fulmen

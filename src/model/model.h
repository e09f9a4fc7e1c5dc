#pragma once

#include "model/pass.h"

namespace fulmen {

/// A forward pass. Each row's result is the same, bit for bit, in any batch.
class Model {
 public:
  virtual ~Model() = default;
  /// Writes the batch to the caches, and returns each row's final hidden state, a temporary.
  virtual Rows forward(Pass& pass) const = 0;
  /// Turns hidden states into logits.
  virtual void predict(const Pass& pass, const Rows& hidden, const Rows& logits) const = 0;
};

}  // namespace fulmen

#pragma once

#include "model/pass.h"
#include "model/rope.h"

namespace fulmen {

/// Half a transformer block: attention or feed-forward. Its temporaries are freed when it returns.
class Sublayer {
 public:
  virtual ~Sublayer() = default;
  virtual void forward(Pass& pass, const Rope& rope, const Rows& x, const Rows& out) const = 0;
};

}  // namespace fulmen

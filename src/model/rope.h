#pragma once

#include <span>
#include <vector>

#include "family/rope_spec.h"

namespace fulmen {

/// The cosines and sines of a pass's rows, which every layer shares.
class Rope {
 public:
  /// Row r is at position lengths[r] - 1.
  Rope(const RopeSpec& spec, std::span<const int32_t> lengths);

  /// Turns the first 2 * frequencies values of x.
  void rotate(int64_t row, RopePairing pairing, float* x) const;

 private:
  int64_t pairs_;
  std::vector<float> cosines_;
  std::vector<float> sines_;
};

}  // namespace fulmen

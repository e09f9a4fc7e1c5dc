#pragma once

#include <span>
#include <vector>

namespace fulmen {

/// out = x / sqrt(mean(x^2) + eps) * weight. Both norms may work in place.
struct RmsNorm {
  std::vector<float> weight;
  float eps = 0;

  void operator()(std::span<const float> x, std::span<float> out) const;
};

/// The same on x minus its mean, plus a bias.
struct LayerNorm {
  RmsNorm scale;
  std::vector<float> bias;

  void operator()(std::span<const float> x, std::span<float> out) const;
};

}  // namespace fulmen

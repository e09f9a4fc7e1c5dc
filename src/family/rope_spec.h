#pragma once

#include <vector>

#include "checkpoint/json.h"

namespace fulmen {

/// Which two dimensions turn together: (2i, 2i + 1), or (i, i + dim / 2).
enum class RopePairing : uint8_t { neighbours, halves };

struct RopeSpec {
  std::vector<float> frequencies;  ///< one per pair
  float amplitude = 1;             ///< multiplies cos and sin
  double stretched_context = 0;    ///< the positions that YaRN's scaling is meant for
  double latent_softmax_gain = 1;  ///< YaRN's factor on DeepSeek's softmax scale
};

/// Reads either spelling of plain, linear, YaRN and Llama 3 RoPE over `dim` dimensions.
RopeSpec read_rope(const Json& config, int64_t dim);

}  // namespace fulmen

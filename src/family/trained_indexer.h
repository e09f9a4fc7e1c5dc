#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "formats/weights.h"

namespace fulmen {

/// What `fulmen train-indexer` writes for a Llama or Qwen model, read whole. docs/formats.md has the format.
struct TrainedIndexer {
  /// output = weight * input + bias
  struct Map {
    int64_t inputs = 0;
    std::vector<uint16_t> weight;  ///< bf16
    std::vector<float> bias;
  };

  /// The maps are empty in a layer that takes the selection before it.
  struct Layer {
    Map keys;
    Map queries;
    Map head_weights;
    std::vector<float> probes;  ///< the start of the first row of the model's q_proj, k_proj and down_proj

    bool is_dense = false;

    [[nodiscard]] bool selects() const { return keys.inputs > 0; }
  };

  explicit TrainedIndexer(const std::filesystem::path& file);

  /// `how` says what differs.
  [[noreturn]] void refuse_model(std::string_view how) const;

  std::string path;
  std::string model_name;
  std::string checksum;  ///< of the whole file
  int64_t topk = 0;
  int64_t keep_first = 0;
  int64_t keep_last = 0;
  int64_t heads = 0;
  int64_t dim = 0;
  std::vector<Layer> layers;
};

}  // namespace fulmen

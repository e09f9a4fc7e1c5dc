#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "formats/weights.h"

namespace fulmen {

/// The weights that share one FP8 scale.
struct Fp8Blocks {
  int64_t rows = 128;
  int64_t columns = 128;
};

/// The tensors of a model folder. Matrices stay in the mapped files, so it must outlive them.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, Fp8Blocks blocks);

  /// `module`.weight, with its scales if it is FP8.
  WeightMatrix matrix(const std::string& module, int64_t rows, int64_t columns);
  [[nodiscard]] std::vector<float> vector(const std::string& name, int64_t size) const;

 private:
  [[nodiscard]] WeightMatrix view(const std::string& name, const std::vector<int64_t>& shape, bool allow_fp8) const;

  std::string folder_;
  Fp8Blocks blocks_;
  std::map<std::string, SafetensorsFile> files_;
  std::map<std::string, const Tensor*> tensors_;
  std::deque<std::vector<float>> widened_scales_;
};

}  // namespace fulmen

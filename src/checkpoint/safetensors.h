#pragma once

#include "checkpoint/tensor_file.h"

namespace fulmen {

class SafetensorsFile final : public TensorFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  std::map<std::string, std::string> metadata;
};

/// Throws unless the tensor has a type of that format's, and the bytes that its shape calls for.
void check_extent(const StoredTensor& tensor);

}  // namespace fulmen

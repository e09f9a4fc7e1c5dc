#pragma once

// Checkpoints on disk, for the tests and the fuzzers.

#include <filesystem>
#include <string>
#include <string_view>

namespace fulmen::test {

std::filesystem::path fixture(const std::string& name);

/// A new folder, removed with this object.
struct TemporaryFolder {
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  void write(const std::string& name, std::string_view contents) const;

  std::filesystem::path path;
};

std::string read_file(const std::filesystem::path& path);
std::string safetensors_bytes(const std::string& header, std::string_view data);
/// Random fp32 weights. Only the vocabulary, 264, is as in the fixtures.
void write_tiny_llama(const TemporaryFolder& folder, unsigned seed = 1);

}  // namespace fulmen::test

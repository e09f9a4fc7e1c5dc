#pragma once

// A case as a safetensors file, which any framework can open. docs/formats.md lists its tensors.

#include <filesystem>

#include "check/case.h"

namespace fulmen::check {

std::string case_file_bytes(const Case& input);
Case read_case_file(const std::filesystem::path& path);

}  // namespace fulmen::check

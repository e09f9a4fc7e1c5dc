#pragma once

// The bytes of one attention-cache row.

#include <cstddef>

#include "base/sizes.h"
#include "fulmen/dtype.h"

namespace fulmen {

void encode_kv_row(KvDtype dtype, const float* values, int64_t width, std::byte* row);
float kv_row_value(KvDtype dtype, const std::byte* row, int64_t index);

}  // namespace fulmen

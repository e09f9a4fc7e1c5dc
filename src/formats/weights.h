#pragma once

#include <cstddef>

#include "formats/numbers.h"

namespace fulmen {

enum class WeightType : uint8_t { fp32, fp16, bf16, fp8 };

constexpr int64_t element_bytes(WeightType type) {
  if (type == WeightType::fp32) return 4;
  return type == WeightType::fp8 ? 1 : 2;
}

/// A row-major matrix as a checkpoint stores it. Nothing need be aligned.
struct WeightMatrix {
  const std::byte* data = nullptr;
  WeightType type = WeightType::fp32;
  int64_t rows = 0;
  int64_t columns = 0;
  /// fp8 only: one float32 factor per block. `block_columns` is a multiple of 16 or covers the row.
  const std::byte* scales = nullptr;
  int64_t block_rows = 1;
  int64_t block_columns = 1;

  [[nodiscard]] const std::byte* row(int64_t index) const { return data + index * columns * element_bytes(type); }

  [[nodiscard]] const std::byte* row_scales(int64_t index) const {
    return scales + index / block_rows * ceil_div(columns, block_columns) * 4;
  }

  [[nodiscard]] float at(int64_t index, int64_t column) const {
    switch (type) {
      case WeightType::fp32: return read_unaligned<float>(row(index), column);
      case WeightType::fp16: return from_fp16(read_unaligned<uint16_t>(row(index), column));
      case WeightType::bf16: return from_bf16(read_unaligned<uint16_t>(row(index), column));
      case WeightType::fp8: break;
    }
    return kE4m3Values[read_unaligned<uint8_t>(row(index), column)] *
           read_unaligned<float>(row_scales(index), column / block_columns);
  }
};

}  // namespace fulmen

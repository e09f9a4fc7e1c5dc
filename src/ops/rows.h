#pragma once

#include <span>

#include "base/sizes.h"

namespace fulmen {

/// A view of a float matrix with one row per token.
struct Rows {
  float* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
  int64_t stride = 0;

  [[nodiscard]] std::span<float> operator[](int64_t row) const {
    return {data + row * stride, static_cast<std::size_t>(width)};
  }
  [[nodiscard]] Rows columns(int64_t first, int64_t how_many) const { return {data + first, count, how_many, stride}; }
  [[nodiscard]] Rows rows(int64_t first, int64_t how_many) const {
    return {data + first * stride, how_many, width, stride};
  }
  /// Makes each head a row. The rows must have no gaps between them.
  [[nodiscard]] Rows heads(int64_t dim) const { return {data, count * (width / dim), dim, dim}; }
};

}  // namespace fulmen

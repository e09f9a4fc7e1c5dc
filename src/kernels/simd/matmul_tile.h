#pragma once

// What the products with weights share.

#include "kernels/simd/tile.h"

namespace fulmen::FULMEN_PATH {

/// Columns that are summed lane by lane.
inline constexpr int64_t kChunk = 1024;
/// Weight rows in a tile. Sums past a matrix's edge are not stored.
inline constexpr int64_t kWeightTile = 4;

/// How far ahead a stream of weights is prefetched: enough to cover memory's latency.
FULMEN_INLINE int64_t tiles_ahead(int64_t row_bytes) { return row_bytes >= 1024 ? 1 : 2; }

/// Where a tile's sums go.
struct TileOutput {
  const MatmulTask& task;
  int64_t first;
  int64_t count;
  bool first_chunk;

  template <int Rows>
  FULMEN_INLINE void add(const F32 (&sums)[Rows][kWeightTile], int64_t row) const {
    F32x4 totals[Rows];
    FULMEN_UNROLL for (int r = 0; r < Rows; ++r) totals[r] = sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
    const int64_t stride = task.output_stride;
    float* corner = task.output + row * stride + first;
    if (count == kWeightTile) {
      FULMEN_UNROLL for (int r = 0; r < Rows; ++r) {
        float* target = corner + r * stride;
        store(target, first_chunk ? totals[r] : load<F32x4>(target) + totals[r]);
      }
      return;
    }
    for (int r = 0; r < Rows; ++r) {
      float* target = corner + r * stride;
      for (int w = 0; w < count; ++w) target[w] = first_chunk ? totals[r][w] : target[w] + totals[r][w];
    }
  }
};

/// The part of a task's weights that is decoded at once.
struct PanelPlace {
  int64_t first_output;
  int64_t outputs;
  int64_t first_column;
  int64_t columns;
};

/// Prefetches the weights of the panel after this one, an equal share with each tile of this one.
class PanelPrefetch {
 public:
  PanelPrefetch(const MatmulTask& task, const PanelPlace& panel) {
    const WeightMatrix& matrix = *task.weights;
    const bool wraps = panel.first_column + panel.columns == matrix.columns;
    const int64_t row = task.first + panel.first_output + (wraps ? panel.outputs : 0);
    const int64_t column = wraps ? 0 : panel.first_column + panel.columns;
    rows_left_ = std::min(panel.outputs, matrix.rows - row);
    stride_ = weight_bytes(matrix.type, matrix.columns);
    bytes_ = weight_bytes(matrix.type, std::min(kChunk, matrix.columns - column));
    data_ = matrix.data;
    row_ = row * stride_ + weight_bytes(matrix.type, column);
    lines_ = ceil_div(kWeightTile * ceil_div(bytes_, kCacheLine), ceil_div(task.rows, kMatmulRows));
  }

  FULMEN_INLINE void advance() {
    for (int64_t i = 0; i < lines_ && rows_left_ > 0; ++i) {
      __builtin_prefetch(data_ + row_ + offset_, 0, 2);
      offset_ += kCacheLine;
      if (offset_ < bytes_) continue;
      offset_ = 0;
      row_ += stride_;
      --rows_left_;
    }
  }

 private:
  const std::byte* data_;
  int64_t stride_;
  int64_t bytes_;
  int64_t lines_;
  int64_t rows_left_;
  int64_t row_;
  int64_t offset_ = 0;
};

}  // namespace fulmen::FULMEN_PATH

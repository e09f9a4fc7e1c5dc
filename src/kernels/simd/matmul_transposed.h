#pragma once

// Transposed products in float32. Each lane takes one column, and adds the weight rows in order.

#include "kernels/simd/float_rows.h"

namespace fulmen::FULMEN_PATH {

/// Passes every input row over some columns of decoded rows.
template <int Vectors>
struct TransposedStrip {
  static constexpr int64_t kWidth = 512;
  static constexpr int64_t kStride = kWidth + 16;

  const MatmulTask& task;
  const float* panel;
  int64_t first_step;
  int64_t steps;
  int64_t column;
  int64_t columns;  ///< the last vector may have fewer than its lanes

  template <int Rows>
  void tile(int64_t row) const {
    const int64_t stride = task.output_stride;
    float* corner = task.output + row * stride + column;
    F32 sums[Rows][Vectors];
    clear_tile(sums);
    FULMEN_UNROLL for (int64_t r = 0; r < Rows; ++r) {
      FULMEN_UNROLL for (int64_t v = 0; v < Vectors; ++v) {
        if (first_step > 0) sums[r][v] = load_floats(corner + r * stride + v * kLanes, Vectors > 1 ? kLanes : columns);
      }
      prefetch_row(reinterpret_cast<const std::byte*>(corner + r * stride + columns), 4 * columns);
    }
    broadcast_tile<FloatDot>(sums, task.input + row * task.input_stride + first_step, task.input_stride, panel, kStride,
                             steps);
    FULMEN_UNROLL for (int64_t r = 0; r < Rows; ++r) {
      FULMEN_UNROLL for (int64_t v = 0; v < Vectors; ++v) {
        store_floats(corner + r * stride + v * kLanes, sums[r][v], Vectors > 1 ? kLanes : columns);
      }
    }
  }
};

/// Covers columns from `done` with strips of this width, and returns where they end.
template <int Vectors, int MostRows>
int64_t multiply_strips(const MatmulTask& task, const FloatRows& decoded, int64_t done) {
  constexpr int64_t kColumns = int64_t{Vectors} * kLanes;
  for (; done + (Vectors > 1 ? kColumns : 1) <= decoded.count; done += kColumns) {
    const TransposedStrip<Vectors> job = {
        task,         decoded.target + done, decoded.first_row - task.first,
        decoded.rows, decoded.first + done,  std::min<int64_t>(kColumns, decoded.count - done)};
    for_each_tile<MostRows>(job, 0, task.rows);
  }
  return done;
}

inline void matmul_transposed(const MatmulTask& task) {
  constexpr int64_t kWidth = TransposedStrip<1>::kWidth;
  constexpr int64_t kStride = TransposedStrip<1>::kStride;
  constexpr int64_t kMostSteps = 64;
  static_assert(FloatRows::kScratchFloats + kMostSteps * kStride <= kMatmulScratch);
  const WeightMatrix& matrix = *task.weights;
  // Few inputs want the decoded rows in L1, and many want to load their sums seldom.
  const int64_t most = task.rows > kTileRows ? kMostSteps : is_coded(matrix.type) ? kLanes : 4;
  const int64_t ahead = std::max<int64_t>(most, 16);
  for (int64_t row = 0; row < task.rows && task.count == 0; ++row) {
    std::fill_n(task.output + row * task.output_stride, matrix.columns, 0.0F);
  }
  for (int64_t column = 0; column < matrix.columns; column += kWidth) {
    const int64_t width = std::min(kWidth, matrix.columns - column);
    for (int64_t step = 0, prefetched = 0; step < task.count; step += most) {
      for (; prefetched < std::min(step + most + ahead, task.count); ++prefetched) {
        prefetch_row(matrix.row(task.first + prefetched) + weight_bytes(matrix.type, column),
                     weight_bytes(matrix.type, width));
      }
      const FloatRows decoded = {matrix,
                                 task.first + step,
                                 std::min(most, task.count - step),
                                 column,
                                 width,
                                 task.scratch + FloatRows::kScratchFloats,
                                 kStride,
                                 task.scratch};
      decode_rows(decoded);
      const int64_t done = task.rows == 1 ? multiply_strips<8, 1>(task, decoded, 0)
                                          : multiply_strips<kTileVectors, kTileRows>(task, decoded, 0);
      multiply_strips<1, kTileRows>(task, decoded, done);
    }
  }
}

}  // namespace fulmen::FULMEN_PATH

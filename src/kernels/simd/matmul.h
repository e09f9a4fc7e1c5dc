#pragma once

// Products with weights in their stored type. An output sums each chunk of columns lane by lane, adds the lanes in
// one fixed tree, and adds the chunks in order. Few rows decode the weights as they go and many share a decoded
// panel, with the same bits either way.

#include "kernels/simd/float_rows.h"

namespace fulmen::FULMEN_PATH {

/// One chunk of columns of four weight rows. At a matrix's edge the last row repeats.
struct WeightTile {
  const std::byte* rows[kWeightTile];
  const std::byte* scales[kWeightTile];
  int64_t first_column;
  int64_t columns;
  int64_t block_columns;
  ScaleType scale_type;
  int64_t outputs;         ///< how many of the rows count
  int64_t prefetch;        ///< bytes from a row to the one that the next tile reads in its place
  const std::byte* ahead;  ///< fp8 prefetches the next tile as one run of bytes: this chunk's share
};

template <class Elements, bool Whole, int Rows>
FULMEN_INLINE void add_columns(F32 (&sums)[Rows][kWeightTile], const WeightTile& weights, const F32* factors,
                               const float* input, int64_t input_stride, int64_t column) {
  constexpr bool kScaled = std::is_same_v<Elements, Fp8Weights>;
  if constexpr (Whole && kScaled) __builtin_prefetch(weights.ahead + kWeightTile * column, 0, 2);
  const int64_t left = weights.columns - column;
  F32 x[Rows];
  FULMEN_UNROLL for (int r = 0; r < Rows; ++r) {
    x[r] = load_floats(input + r * input_stride + column, Whole ? kLanes : left);
  }
  FULMEN_UNROLL for (int w = 0; w < kWeightTile; ++w) {
    const std::byte* source = weights.rows[w] + column * Elements::kBytes;
    if constexpr (Whole && !kScaled) __builtin_prefetch(source + weights.prefetch, 0, 2);
    F32 weight = Whole ? Elements::read(source) : read_some<Elements>(source, left);
    if constexpr (kScaled) weight *= factors[w];
    FULMEN_UNROLL for (int r = 0; r < Rows; ++r) sums[r][w] = fma(weight, x[r], sums[r][w]);
  }
}

template <class Elements, int Rows>
FULMEN_INLINE void add_chunk(F32 (&sums)[Rows][kWeightTile], const WeightTile& weights, const float* input,
                             int64_t input_stride) {
  constexpr bool kScaled = std::is_same_v<Elements, Fp8Weights>;
  F32 factors[kWeightTile] = {};
  int64_t column = 0;
  for (int64_t block = kScaled ? weights.first_column / weights.block_columns : 0;; ++block) {
    int64_t end = weights.columns;
    if constexpr (kScaled) {
      end = std::min((block + 1) * weights.block_columns - weights.first_column, end);
      FULMEN_UNROLL for (int w = 0; w < kWeightTile; ++w) {
        factors[w] = splat<F32>(fp8_factor(weights.scale_type, weights.scales[w], block));
      }
    }
    for (; column + kLanes <= end; column += kLanes) {
      add_columns<Elements, true>(sums, weights, factors, input, input_stride, column);
    }
    if (end == weights.columns) break;
  }
  if (column < weights.columns) add_columns<Elements, false>(sums, weights, factors, input, input_stride, column);
}

/// Passes every input row over one tile of weights.
template <class Elements>
struct TileProduct {
  const MatmulTask& task;
  const WeightTile& weights;
  int64_t output;

  template <int Rows>
  FULMEN_INLINE void tile(int64_t row) const {
    F32 sums[Rows][kWeightTile];
    clear_tile(sums);
    add_chunk<Elements>(sums, weights, task.input + row * task.input_stride + weights.first_column, task.input_stride);
    TileOutput{task, output, weights.outputs, weights.first_column == 0}.add(sums, row);
  }
};

/// Passes every input row over a decoded panel, and meanwhile prefetches the next. The rows of a tile are interleaved,
/// so that it comes from L2 as one stream.
struct PanelProduct {
  static constexpr int64_t kMostFloats = 48 * 1024;
  static_assert(32 * kChunk <= kMostFloats && kMostFloats + FloatRows::kScratchFloats <= kMatmulScratch);

  const MatmulTask& task;
  PanelPlace panel;
  PanelPrefetch next;

  /// Adds Vectors vectors of columns, and moves on.
  template <int Vectors, int Rows>
  FULMEN_INLINE static void add_vectors(F32 (&sums)[Rows][kWeightTile], const float*& weights,
                                        const float* (&inputs)[Rows]) {
    FULMEN_UNROLL for (int64_t v = 0; v < Vectors; ++v) {
      F32 x[Rows];
      FULMEN_UNROLL for (int r = 0; r < Rows; ++r) x[r] = load<F32>(inputs[r] + v * kLanes);
      FULMEN_UNROLL for (int64_t w = 0; w < kWeightTile; ++w, weights += kLanes) {
        const auto weight = load<F32>(weights);
        FULMEN_UNROLL for (int r = 0; r < Rows; ++r) sums[r][w] = accumulate(sums[r][w], weight, x[r]);
      }
    }
    FULMEN_UNROLL for (int r = 0; r < Rows; ++r) {
      const float* input = inputs[r] + int64_t{Vectors} * kLanes;
      if constexpr (Vectors > 1) asm("" : "+r"(input));  // a load without an index is quicker
      inputs[r] = input;
    }
  }

  template <int Rows>
  void tile(int64_t row) {
    // Larger tiles leave the loop's own instructions room enough.
    constexpr int kUnroll = Rows == 3 ? 4 : 1;
    const auto [first_output, outputs, first_column, columns] = panel;
    const int64_t vectors = columns / kLanes;
    const float* corner = task.input + row * task.input_stride + first_column;
    alignas(kCacheLine) float tails[Rows][kLanes] = {};
    for (int r = 0; r < Rows && columns % kLanes != 0; ++r) {
      std::copy_n(corner + r * task.input_stride + vectors * kLanes, columns % kLanes, tails[r]);
    }
    const float* weights = task.scratch;
    for (int64_t output = 0; output < outputs; output += kWeightTile) {
      next.advance();
      const float* inputs[Rows];
      FULMEN_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = corner + r * task.input_stride;
      F32 sums[Rows][kWeightTile];
      clear_tile(sums);
      for (int64_t i = vectors / kUnroll; i > 0; --i) add_vectors<kUnroll>(sums, weights, inputs);
      for (int64_t i = vectors % kUnroll; i > 0; --i) add_vectors<1>(sums, weights, inputs);
      if (columns % kLanes != 0) {
        FULMEN_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = tails[r];
        add_vectors<1>(sums, weights, inputs);
      }
      const int64_t count = std::min(kWeightTile, outputs - output);
      TileOutput{task, first_output + output, count, first_column == 0}.add(sums, row);
    }
  }
};

/// Reads each weight once, straight from the checkpoint's mapping, and meanwhile prefetches the next four rows.
template <class Elements>
void stream_product(const MatmulTask& task) {
  const WeightMatrix& matrix = *task.weights;
  const int64_t row_bytes = weight_bytes(matrix.type, matrix.columns);
  auto* scratch = reinterpret_cast<std::byte*>(task.scratch);
  WeightTile weights = {};
  weights.block_columns = matrix.block_columns;
  weights.scale_type = matrix.scale_type;
  for (int64_t output = 0; output < task.count; output += kWeightTile) {
    weights.outputs = std::min(kWeightTile, task.count - output);
    const bool last = task.first + output + 2 * kWeightTile > matrix.rows;
    weights.prefetch = last ? 0 : kWeightTile * row_bytes;
    for (int64_t column = 0; column < matrix.columns; column += kChunk) {
      const int64_t offset = weight_bytes(matrix.type, column);
      weights.first_column = column;
      weights.columns = std::min(kChunk, matrix.columns - column);
      weights.ahead =
          last ? scratch : matrix.data + (task.first + output + kWeightTile) * row_bytes + kWeightTile * offset;
      FULMEN_UNROLL for (int64_t w = 0; w < kWeightTile; ++w) {
        const int64_t index = task.first + output + std::min(w, weights.outputs - 1);
        weights.rows[w] = matrix.data + index * row_bytes + offset;
        if constexpr (std::is_same_v<Elements, Fp8Weights>) {
          if (column == 0) weights.scales[w] = matrix.row_scales(index);
          weights.rows[w] = prepare_fp8(weights.rows[w], weights.columns, scratch + w * (2 * kChunk + kCacheLine));
        }
      }
      const TileProduct<Elements> job = {task, weights, output};
      for_each_tile<std::min(kMatmulRows, 4)>(job, 0, task.rows);
    }
  }
}

inline void matmul(const MatmulTask& task) {
  const WeightMatrix& matrix = *task.weights;
  if (task.rows <= kStreamedRows) {
    switch (matrix.type) {
      case WeightType::fp32: stream_product<Fp32Elements>(task); return;
      case WeightType::fp16: stream_product<Fp16Elements>(task); return;
      case WeightType::bf16: stream_product<Bf16Elements>(task); return;
      case WeightType::fp8: stream_product<Fp8Weights>(task); return;
      default: break;
    }
  }
  // Inputs are read again for each panel, but it must leave them room in L2.
  const int64_t panel_rows = 64 * matrix.columns <= PanelProduct::kMostFloats ? 64 : 32;
  for (int64_t output = 0; output < task.count; output += panel_rows) {
    for (int64_t column = 0; column < matrix.columns; column += kChunk) {
      const PanelPlace panel = {output, std::min(panel_rows, task.count - output), column,
                                std::min(kChunk, matrix.columns - column)};
      // At a matrix's edge, the rest of a tile holds whatever was there. Its sums are not stored.
      decode_rows({matrix, task.first + output, panel.outputs, column, panel.columns, task.scratch,
                   round_up(panel.columns, kLanes), task.scratch + PanelProduct::kMostFloats, /*is_tiled=*/true});
      PanelProduct job = {task, panel, PanelPrefetch(task, panel)};
      for_each_tile<kMatmulRows>(job, 0, task.rows);
    }
  }
}

}  // namespace fulmen::FULMEN_PATH

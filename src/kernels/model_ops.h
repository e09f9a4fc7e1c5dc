#pragma once

// One thread's share of an attention or a matrix product. src/ops cuts the work into these.
// In all of them an output's order of summation is fixed, whatever else the task holds.

#include <cstddef>

#include "base/arena.h"
#include "formats/kv_row.h"
#include "formats/weights.h"

namespace fulmen {

inline constexpr int kAttentionKeys = 64;
/// Scratch rows are padded to this many floats, the widest vector's pair.
inline constexpr int kRowPadding = 32;
/// Attention in bf16 takes keys, values and RoPE parts that are multiples of this.
inline constexpr int kNarrowAttentionStep = 64;

/// Running softmax state of some queries that share a KV head.
struct AttentionState {
  AttentionState(Arena& arena, int64_t capacity, int64_t key_width, int64_t value_width)
      : key_dim(static_cast<int>(key_width)),
        value_dim(static_cast<int>(value_width)),
        value_stride(round_up(value_width, kRowPadding)),
        queries(arena.take<float>(capacity * key_width)),
        visible(arena.take<int32_t>(capacity)),
        peak(arena.take<float>(capacity)),
        mass(arena.take<float>(capacity)),
        sums(arena.take<float>(capacity * value_stride)),
        weights(arena.take<float>(capacity * kAttentionKeys)),
        panel(arena.take<float>(kAttentionKeys * (std::max(key_width, value_width) + kRowPadding))),
        narrow_rows(arena.take<std::byte>(kAttentionKeys * (key_width + value_width) * 2)) {}

  int count = 0;
  int key_dim;
  int value_dim;
  int64_t value_stride;
  float logit_scale = 1;   ///< for attend_bf16, whose queries are packed bf16 and not scaled
  float* queries;          ///< [count, key_dim], times the softmax scale
  int32_t* visible;        ///< [count]: how many of the block's keys each query sees
  float* peak;             ///< [count]: the largest logit so far
  float* mass;             ///< [count]: sum of exp(logit - peak)
  float* sums;             ///< [count, value_stride]: sum of exp(logit - peak) * value
  float* weights;          ///< [count, kAttentionKeys], scratch
  float* panel;            ///< scratch
  std::byte* narrow_rows;  ///< scratch
};

/// Every entry points at a selected row: a short block repeats its last.
struct KvBlock {
  KvFormat format;
  int count;
  std::array<const std::byte*, kAttentionKeys> keys;
  std::array<const std::byte*, kAttentionKeys> values;
  std::array<const std::byte*, kAttentionKeys> scales;  ///< for a dtype that keeps them outside the row
};

inline constexpr int kGatheredKeys = 512;
/// How many rows ahead the kernel prefetches.
inline constexpr int kGatheredAhead = 32;

/// Selected rows of a bf16 cache.
struct GatheredRows {
  int count;
  int64_t key_to_value;  ///< in bytes
  /// The last is repeated kGatheredAhead + 3 times.
  std::array<const std::byte*, kGatheredKeys + kGatheredAhead + 3> keys;
};

struct AttentionOps {
  /// Folds a block of rows into the state, and meanwhile prefetches the next block, which may be empty.
  void (*block)(AttentionState& state, const KvBlock& block, const KvBlock& next) = nullptr;
  /// The same for a few queries that see all the rows, or null. Keys and values are multiples of kNarrowAttentionStep.
  void (*gathered)(AttentionState& state, const GatheredRows& rows) = nullptr;
};

/// Floats of scratch that a matrix task needs.
inline constexpr int64_t kMatmulScratch = 70 * 1024;

/// Input rows in a task: their chunk of columns should stay in L2 while the weights pass.
inline constexpr int64_t kMostTaskRows = 144;
inline constexpr int64_t kMostInt8Rows = 96;

/// The weight rows first .. first + count - 1, applied to `rows` input rows.
struct MatmulTask {
  const WeightMatrix* weights;
  int64_t first;
  int64_t count;
  const float* input;
  int64_t input_stride;
  float* output;
  int64_t output_stride;
  int64_t rows;
  float* scratch;
  bool repeats = false;  ///< whether the last task with this scratch had the same matrix and input rows
};

struct ModelOps {
  AttentionOps attend;
  /// output[r, i] = sum over c of input[r, c] * weights[first + i, c]
  void (*matmul)(const MatmulTask& task);
  /// output[r, c] = sum over i of input[r, i] * weights[first + i, c]
  void (*matmul_transposed)(const MatmulTask& task);
  /// gate[i] = silu(gate[i]) * up[i]
  void (*swiglu)(float* gate, const float* up, int64_t count);
  /// `matmul` with inputs rounded to int8, or null. Returns false, having done nothing, for a kind of matrix that it
  /// does not take.
  bool (*matmul_int8)(const MatmulTask& task) = nullptr;
  /// The first three with bf16 products, or null where those are no faster. The cache is not fp32.
  AttentionOps attend_bf16 = {};
  decltype(matmul_int8) matmul_bf16 = nullptr;
  decltype(matmul_int8) matmul_transposed_bf16 = nullptr;

  [[nodiscard]] constexpr ModelOps with_int8(decltype(matmul_int8) product) const {
    return {attend, matmul, matmul_transposed, swiglu, product};
  }
  [[nodiscard]] constexpr ModelOps with_bf16(AttentionOps attention, decltype(matmul_bf16) product,
                                             decltype(matmul_bf16) transposed) const {
    return {attend, matmul, matmul_transposed, swiglu, matmul_int8, attention, product, transposed};
  }
};

}  // namespace fulmen

#pragma once

// The formats of weights. A new one is a row of kWeightFormats, a case of `coded_run`, and a decoder in
// kernels/simd/weight_decoders.h.

#include <cstddef>
#include <memory>

#include "formats/numbers.h"

namespace fulmen {

/// From fp8 to uint8 the scales lie apart from the codes, and of two codes in a byte the even column's is the low one.
/// The rest are ggml's blocks, which hold their own scales.
// clang-format off
enum class WeightType : uint8_t {
  fp32, fp16, bf16, fp8, fp4, int4, int8, uint8,
  q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4,
};
// clang-format on
enum class ScaleType : uint8_t { fp32, fp16, bf16, e8m0, e4m3 };

/// What each 4-bit code stands for.
using Levels = std::array<std::int8_t, 16>;
inline constexpr Levels kTwiceE2m1 = [] {
  Levels levels{};
  for (std::size_t code = 0; code < levels.size(); ++code) levels[code] = static_cast<int8_t>(2 * kE2m1Values[code]);
  return levels;
}();
inline constexpr Levels kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct WeightFormat {
  std::string_view name;
  int64_t columns;  ///< of the shortest run that takes whole bytes; a power of two
  int64_t bytes;
  int bits = 0;   ///< of an integer code; 0 for floats
  int zero = 0;   ///< the code of 0
  int group = 0;  ///< the columns that share a scale, in ggml's blocks
  bool has_min = false;
  const Levels* levels = nullptr;
};

inline constexpr auto kWeightFormats = std::to_array<WeightFormat>({
    {"F32", 1, 4},
    {"F16", 1, 2},
    {"BF16", 1, 2},
    {"FP8", 1, 1},
    {"FP4", 2, 1, 4, 0, 0, false, &kTwiceE2m1},
    {"INT4", 2, 1, 4, 8},
    {"INT8", 1, 1, 8, 128},
    {"UINT8", 1, 1, 8, 128},
    {"Q8_0", 32, 34, 8, 128, 32},
    {"Q4_0", 32, 18, 4, 8, 32},
    {"Q4_1", 32, 20, 4, 0, 32, true},
    {"Q5_0", 32, 22, 5, 16, 32},
    {"Q5_1", 32, 24, 5, 0, 32, true},
    {"Q2_K", 256, 84, 2, 0, 16, true},
    {"Q3_K", 256, 110, 3, 4, 16},
    {"Q4_K", 256, 144, 4, 0, 32, true},
    {"Q5_K", 256, 176, 5, 0, 32, true},
    {"Q6_K", 256, 210, 6, 32, 16},
    {"IQ4_NL", 32, 18, 4, 0, 32, false, &kIq4Levels},
    {"IQ4_XS", 256, 136, 4, 0, 32, false, &kIq4Levels},
    {"MXFP4", 32, 17, 4, 0, 32, false, &kTwiceE2m1},
});

constexpr const WeightFormat& format_of(WeightType type) { return kWeightFormats[static_cast<std::size_t>(type)]; }
constexpr bool is_coded(WeightType type) { return type > WeightType::fp8; }
constexpr bool is_ggml_block(WeightType type) { return type > WeightType::uint8; }
constexpr bool has_scale_tensor(WeightType type) { return type >= WeightType::fp8 && !is_ggml_block(type); }

/// The columns of one mxfp4 row that share a scale.
inline constexpr int64_t kFp4Block = 32;

constexpr int64_t weight_bytes(WeightType type, int64_t count) {
  return count * format_of(type).bytes >> std::countr_zero(static_cast<uint64_t>(format_of(type).columns));
}

constexpr int64_t scale_bytes(ScaleType type) { return type == ScaleType::fp32 ? 4 : type < ScaleType::e8m0 ? 2 : 1; }

inline float read_scale(ScaleType type, const std::byte* scales, int64_t index) {
  if (type == ScaleType::fp32) return read_unaligned<float>(scales, index);
  if (type == ScaleType::e8m0) return kE8m0Values[read_unaligned<uint8_t>(scales, index)];
  if (type == ScaleType::e4m3) return kE4m3Values[read_unaligned<uint8_t>(scales, index)];
  const auto code = read_unaligned<uint16_t>(scales, index);
  return type == ScaleType::bf16 ? from_bf16(code) : from_fp16(code);
}

/// Stored neighbours that share a scale. Each is (its code or its code's level - zero) * scale - min.
struct CodedRun {
  static constexpr int kColumns = 16;

  std::array<uint8_t, kColumns> codes;
  int zero;
  float scale;
  float min;
};

/// A row-major matrix as a checkpoint stores it. Nothing need be aligned.
struct WeightMatrix {
  const std::byte* data = nullptr;
  WeightType type = WeightType::fp32;
  int64_t rows = 0;
  int64_t columns = 0;
  /// One for each block, whose width is a multiple of 16 or covers the row. Integer codes fill whole runs of 16.
  const std::byte* scales = nullptr;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  ScaleType scale_type = ScaleType::fp32;
  /// NVFP4 multiplies all scales by one number, or divides them.
  float scale_factor = 1;
  float scale_divisor = 1;
  const uint8_t* zeros = nullptr;          ///< if each block has its own code of 0, laid out as the scales are
  const int32_t* order = nullptr;          ///< if the columns are stored in another order: the column at each place
  std::shared_ptr<const void> owner = {};  ///< of whatever is not in a mapped file

  [[nodiscard]] const std::byte* row(int64_t index) const { return data + index * weight_bytes(type, columns); }
  [[nodiscard]] int64_t row_blocks() const { return ceil_div(columns, block_columns); }
  [[nodiscard]] int64_t blocks() const {
    return has_scale_tensor(type) ? ceil_div(rows, block_rows) * row_blocks() : 0;
  }
  [[nodiscard]] const std::byte* row_scales(int64_t index) const {
    return scales + index / block_rows * row_blocks() * scale_bytes(scale_type);
  }

  /// All that it takes.
  [[nodiscard]] int64_t bytes() const {
    return rows * weight_bytes(type, columns) + blocks() * (scale_bytes(scale_type) + (zeros != nullptr ? 1 : 0)) +
           (order != nullptr ? 4 * columns : 0);
  }

  /// The run that starts at place `first` of a row of integer codes.
  [[nodiscard]] CodedRun coded_run(int64_t index, int64_t first) const;
  /// The definition of the values: `count` columns from `first`, a multiple of 16.
  void read(int64_t index, int64_t first, int64_t count, float* values) const;
  /// Whether a value is still one rounding from its code once its zero point is folded into its min.
  [[nodiscard]] bool folds_zeros() const { return zeros == nullptr || scale_type != ScaleType::fp32; }
};

}  // namespace fulmen

#include "model/quantise_weights.h"

#include <atomic>
#include <cmath>
#include <vector>

#include "backend/cpu/parts.h"
#include "base/memory.h"
#include "base/names.h"

namespace fulmen {
namespace {

constexpr int kBlock = 32;
constexpr float kFp16Max = 65504;

using Block = std::span<const float, kBlock>;

uint16_t to_fp16(float value) {
  return static_cast<uint16_t>((std::signbit(value) ? 0x8000 : 0) | std::min(minifloat_code<10, 15>(value), 0x7BFF));
}

float level_of(float value, float factor, float least, float most) {
  return (std::min(std::max(value * factor, least), most) + 0x1.8p23F) - 0x1.8p23F;
}

/// Writes the scale, and returns what a value is multiplied by to get its level.
float write_scale(float scale, std::byte* target) {
  const uint16_t code = to_fp16(scale);
  write_unaligned(target, 0, code);
  return (code & 0x7FFF) == 0 ? 0 : 1 / from_fp16(code);
}

void write_q8_0(Block values, float peak, std::byte* target) {
  const float factor = write_scale(std::abs(peak) / 127, target);
  for (int i = 0; i < kBlock; ++i) {
    write_unaligned(target + 2, i, static_cast<std::int8_t>(level_of(values[i], factor, -127, 127)));
  }
}

/// Tries several levels for the largest value, fits a scale to each by least squares, and keeps the best.
void write_q4_0(Block values, float peak, std::byte* target) {
  constexpr int kSums = 8;
  float best_scale = 0;
  float best_gain = 0;
  for (const float level : {-7.0F, -7.4F, -7.7F, -8.0F, -8.3F, -8.7F, 7.0F}) {
    const float factor = std::abs(peak) < 0x1p-60F ? 0 : level / peak;
    std::array<float, kSums> products = {};
    std::array<float, kSums> squares = {};
    for (int first = 0; first < kBlock; first += kSums) {
      for (int i = 0; i < kSums; ++i) {
        const float code = level_of(values[first + i], factor, -8, 7);
        products[i] += code * values[first + i];
        squares[i] += code * code;
      }
    }
    for (int i = 1; i < kSums; ++i) {
      products[0] += products[i];
      squares[0] += squares[i];
    }
    const float scale = products[0] / std::max(squares[0], 1.0F);
    if (scale * products[0] <= best_gain) continue;
    best_gain = scale * products[0];
    best_scale = scale;
  }
  const float factor = write_scale(best_scale, target);
  const auto code = [&](int i) { return static_cast<int>(level_of(values[i], factor, -8, 7)) + 8; };
  for (int i = 0; i < kBlock / 2; ++i) target[2 + i] = static_cast<std::byte>(code(i) | code(i + kBlock / 2) << 4);
}

}  // namespace

std::optional<WeightType> parse_quantization(std::string_view text) {
  constexpr Names<WeightType, 3> kNames = {
      {{{"auto", WeightType::fp32}, {"int4", WeightType::q4_0}, {"int8", WeightType::q8_0}}}};
  const WeightType type = kNames.parse("quantization", text);
  return type == WeightType::fp32 ? std::nullopt : std::optional(type);
}

bool can_narrow(const WeightMatrix& matrix, WeightType type) {
  const WeightFormat& format = format_of(matrix.type);
  const int64_t bits = format.bits > 0 ? format.bits : 8 * format.bytes;
  return bits > format_of(type).bits && matrix.rows * matrix.columns > 0 && matrix.columns % kBlock == 0;
}

WeightMatrix quantise_weights(const WeightMatrix& matrix, WeightType type, Executor& threads, std::string_view name) {
  const int64_t row_bytes = weight_bytes(type, matrix.columns);
  const auto codes = std::make_shared<Buffer>(matrix.rows * row_bytes);
  codes->prefer_huge_pages();
  std::atomic<bool> is_damaged = false;
  for_each_part(threads, matrix.rows, matrix.columns, [&](int64_t row, int64_t end) {
    std::vector<float> values(matrix.columns);
    for (; row < end; ++row) {
      matrix.read(row, 0, matrix.columns, values.data());
      if (const auto [size, is_finite] = largest_finite(values.data(), matrix.columns); !is_finite || size > kFp16Max) {
        is_damaged = true;
        return;
      }
      for (int64_t first = 0; first < matrix.columns; first += kBlock) {
        const Block block(&values[first], kBlock);
        const float size = largest_finite(block.data(), kBlock).magnitude;
        (type == WeightType::q8_0 ? write_q8_0 : write_q4_0)(
            block, std::ranges::count(block, size) > 0 ? size : -size,
            codes->data() + row * row_bytes + weight_bytes(type, first));
      }
    }
  });
  if (is_damaged) {
    fail("cannot quantise ", excerpt(name), ", which has a value that is NaN or beyond ", kFp16Max,
         "; the checkpoint is probably damaged");
  }
  return {.data = codes->data(), .type = type, .rows = matrix.rows, .columns = matrix.columns, .owner = codes};
}

}  // namespace fulmen

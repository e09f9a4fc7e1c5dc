#pragma once

// Weights of any stored type as rows of floats.

#include "kernels/simd/decoders.h"
#include "kernels/simd/weight_lanes.h"

namespace fulmen::FULMEN_PATH {

/// What `prepare_fp8` gives: each value over 256.
struct Fp8Weights : std::conditional_t<kWidensFp8, Fp16Elements, Fp8Elements> {};

FULMEN_INLINE float fp8_factor(ScaleType type, const std::byte* row_scales, int64_t block) {
  return read_scale(type, row_scales, block) * 256;
}

/// Returns `count` codes as Fp8Weights, in `target` if they are widened. A pass of its own widens twice as many at a
/// time, and leaves a conversion from memory, which needs no shuffle.
FULMEN_INLINE const std::byte* prepare_fp8(const std::byte* source, int64_t count, std::byte* target) {
  if constexpr (!kWidensFp8) return source;
  constexpr int64_t kStep = kVectorBytes / 2;
  int64_t i = 0;
  FULMEN_PRAGMA(GCC unroll 4)
  for (; i + kStep <= count; i += kStep) store(target + 2 * i, load_e4m3_as_fp16(source + i));
  if (i < count) {
    const U32 rest = load_bytes(source + i, count - i);
    store(target + 2 * i, load_e4m3_as_fp16(&rest));
  }
  return target;
}

/// The vectors of the result lie Pitch vectors apart.
template <int64_t Pitch>
void decode_row(const WeightMatrix& matrix, int64_t row, int64_t first, int64_t count, float* target) {
  const std::byte* source = matrix.row(row) + weight_bytes(matrix.type, first);
  alignas(kCacheLine) float own[kChunk];
  auto* staged = reinterpret_cast<std::byte*>(own);
  switch (matrix.type) {
    case WeightType::fp32: decode_elements<Fp32Elements>(source, count, target, 1, Pitch); return;
    case WeightType::fp16: decode_elements<Fp16Elements>(source, count, target, 1, Pitch); return;
    case WeightType::bf16: decode_elements<Bf16Elements>(source, count, target, 1, Pitch); return;
    case WeightType::fp8: break;
    default:
      matrix.read(row, first, count, own);
      decode_elements<Fp32Elements>(staged, count, target, 1, Pitch);
      return;
  }
  const std::byte* scales = matrix.row_scales(row);
  source = prepare_fp8(source, count, staged);
  for (int64_t done = 0, block = first / matrix.block_columns; done < count; ++block) {
    const int64_t end = std::min((block + 1) * matrix.block_columns - first, count);
    decode_elements<Fp8Weights, true>(source + done * Fp8Weights::kBytes, end - done, target + done * Pitch,
                                      fp8_factor(matrix.scale_type, scales, block), Pitch);
    done = end;
  }
}

/// Decodes up to kChunk columns from a multiple of 256, and pads them to whole vectors. The target has room for a whole
/// number of kLanes rows.
inline void decode_rows(const FloatRows& job) {
  if (job.matrix.order == nullptr && job.matrix.folds_zeros() && with_decoder(job.matrix, job)) return;
  for (int64_t i = 0; i < job.rows; ++i) {
    if (job.is_tiled) {
      decode_row<kWeightTile>(job.matrix, job.first_row + i, job.first, job.count, job.start_of(i));
    } else {
      decode_row<1>(job.matrix, job.first_row + i, job.first, job.count, job.start_of(i));
    }
  }
}

}  // namespace fulmen::FULMEN_PATH

#pragma once

// Reads as many rows of integer codes as there are lanes, and runs their decoder.

#include "kernels/simd/matmul_tile.h"
#include "kernels/simd/weight_decoders.h"

namespace fulmen::FULMEN_PATH {

/// What one chunk of columns takes on its way to the decoder.
struct LaneScratch {
  static constexpr int kMostGroups = kChunk / 16;

  U32 words[kChunk / 32 * 34 / 4 + kLanes];
  F32 scales[kMostGroups];
  F32 mins[kMostGroups];
};

/// Prefetches one run of bytes, in steps.
struct Lookahead {
  const std::byte* next;

  /// The bytes need not be whole lines: the overlap costs less than a branch.
  FULMEN_INLINE void advance(int64_t bytes) {
    FULMEN_UNROLL for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(next + at, 0, 2);
    next += bytes;
  }
};

/// Prefetches each group's share of bytes as it passes, since a burst would stall.
template <class Decoder, class Take>
struct Paced {
  static constexpr int64_t kShare = ceil_div(Decoder::kBytes * kLanes * 4 * Decoder::kCoding.words, Decoder::kColumns);

  Take& take;
  Lookahead ahead;

  FULMEN_INLINE void operator()(const U32 (&codes)[Decoder::kCoding.words], F32 scale, F32 min) {
    ahead.advance(kShare);
    take(codes, scale, min);
  }
};

/// The same rows of codes, of scales or of zero points. At a matrix's edge the last row repeats.
class LaneRows {
 public:
  LaneRows() = default;
  LaneRows(const void* table, int64_t row_bytes, int64_t first, int64_t rows, int64_t rows_sharing = 1) {
    const auto* bytes = static_cast<const std::byte*>(table);
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t row = std::min(first + lane, rows - 1);
      rows_[lane] = bytes + (rows_sharing == 1 ? row : row / rows_sharing) * row_bytes;
    }
    readable_ = bytes + (rows_sharing == 1 ? rows : ceil_div(rows, rows_sharing)) * row_bytes - rows_[kLanes - 1];
  }

  /// Word i of each row, from `offset`, goes to words[i].
  FULMEN_INLINE void read(int64_t offset, U32* words) const {
    if (offset + kVectorBytes > readable_) [[unlikely]] {
      return read_last(offset, words);
    }
    U32 columns[kLanes];
    load_columns(rows_, offset, columns);
    FULMEN_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = columns[i];
  }

  /// It also prefetches as many bytes of the rows that come next.
  void read(int64_t offset, int64_t bytes, U32* words) const {
    prefetch_row(rows_[kLanes - 1] + std::min(rows_[1] - rows_[0] + offset * kLanes, readable_), bytes * kLanes);
    for (int64_t at = 0; at < bytes; at += kVectorBytes) read(offset + at, words + at / 4);
  }

 private:
  [[gnu::noinline]] void read_last(int64_t offset, U32* target) const {
    U32 words[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t left = rows_[kLanes - 1] + readable_ - rows_[lane] - offset;
      words[lane] = load_bytes(rows_[lane] + offset, std::min<int64_t>(left, kVectorBytes));
    }
    transpose(words);
    std::memcpy(target, words, sizeof(words));
  }

  const std::byte* rows_[kLanes];
  int64_t readable_;  ///< bytes from the last lane's row to the table's end
};

/// e4m3 comes out 256 times too small. If not `Exact`, the two ends of e8m0 are 0 and infinity.
template <ScaleType Type, bool Exact>
FULMEN_INLINE F32 lane_scale(const U32* words, int index) {
  if constexpr (Type == ScaleType::fp32) return as<F32>(words[index]);
  if constexpr (Type == ScaleType::fp16) return low_fp16(words[index / 2] >> index % 2 * 16);
  if constexpr (Type == ScaleType::bf16)
    return as<F32>(index % 2 == 0 ? words[index / 2] << 16 : words[index / 2] & 0xFFFF0000U);
  if constexpr (Type == ScaleType::e8m0 && Exact) return e8m0_values(*words >> index * 8 & 0xFF);
  if constexpr (Type == ScaleType::e8m0)
    return as<F32>((index == 3 ? *words >> 1 : *words << (23 - 8 * index)) & 0x7F800000U);
  // As in load_e4m3_as_fp16, for two codes at once.
  const U16 halves = as<U16>(as<I16>(index % 2 == 0 ? as<U16>(*words) << 8 : as<U16>(*words) & 0xFF00) >> 1);
  return low_fp16(as<U32>(halves ^ ((halves + 0x80) & 0x4000)) >> index / 2 * 16);
}

template <ScaleType Type, bool Exact = true>
FULMEN_INLINE void widen_scales(const U32* words, int64_t count, float factor, F32* scales) {
  if (Type == ScaleType::e4m3) factor *= 256;
  for (int64_t first = 0; first < count; first += 4, words += scale_bytes(Type)) {
    FULMEN_UNROLL for (int i = 0; i < 4; ++i) scales[first + i] = lane_scale<Type, Exact>(words, i) * factor;
  }
}

/// One lane for each of the weight rows from `first_row`.
class WeightLanes {
 public:
  /// If not `exact`, a scale may be one rounding off.
  WeightLanes(const WeightMatrix& matrix, int64_t first_row, LaneScratch& scratch, bool exact)
      : matrix_(matrix),
        scratch_(scratch),
        exact_(exact),
        codes_(matrix.data, weight_bytes(matrix.type, matrix.columns), first_row, matrix.rows) {
    if (matrix.scales == nullptr) return;
    const int64_t across = matrix.row_blocks();
    scales_ = {matrix.scales, across * scale_bytes(matrix.scale_type), first_row, matrix.rows, matrix.block_rows};
    if (matrix.zeros != nullptr) zeros_ = {matrix.zeros, across, first_row, matrix.rows, matrix.block_rows};
  }

  /// Up to kChunk columns, in whole blocks. It prefetches as many bytes as it reads.
  template <class Decoder, class Take>
  FULMEN_INLINE void decode(int64_t first, int64_t count, Lookahead& ahead, Take& take) const {
    // A large block of an odd size is read by itself. Small ones repeat their alignment after kPeriod.
    constexpr bool kAlone = Decoder::kColumns > 32 && Decoder::kBytes % 4 != 0;
    constexpr int kPeriod = kAlone ? 1 : 4 / std::gcd(Decoder::kBytes, 4);
    if (matrix_.scales != nullptr) read_scales(first, count, Decoder::kColumns);
    const uint32_t flip = (kWideZero ^ (matrix_.type == WeightType::uint8 ? 128 : 0)) * kEachByte;
    const int64_t blocks = count / Decoder::kColumns;
    const int64_t offset = first / Decoder::kColumns * Decoder::kBytes;
    Paced<Decoder, Take> paced = {take, ahead};
    // Reading a little at a time lets its shuffles and waits overlap the arithmetic.
    for (int64_t block = 0, read = 0; block < blocks;) {
      const int64_t start = block * Decoder::kBytes;
      const int64_t base = kAlone ? start : 0;
      if (kAlone) read = start;
      const int64_t wanted = std::min(block + kPeriod, blocks) * Decoder::kBytes;
      for (; read < wanted; read += kVectorBytes) codes_.read(offset + read, scratch_.words + (read - base) / 4);
      const U32* words = scratch_.words + (start - base) / 4;
      FULMEN_UNROLL for (int i = 0; i < kPeriod; ++i) {
        if (i > 0 && block == blocks) break;
        Decoder::decode({words, i * Decoder::kBytes, scratch_.scales + block, scratch_.mins + block, flip}, paced);
        ++block;
      }
    }
    ahead = paced.ahead;
  }

 private:
  /// Fills in a scale, and perhaps a min, for each `group` columns.
  [[gnu::noinline]] void read_scales(int64_t first, int64_t count, int64_t group) const {
    const WeightMatrix& matrix = matrix_;
    const int64_t first_block = first / matrix.block_columns;
    const int64_t blocks = (first + count - 1) / matrix.block_columns - first_block + 1;
    const int64_t size = scale_bytes(matrix.scale_type);
    scales_.read(first_block * size, blocks * size, scratch_.words);
    const float half = matrix.type == WeightType::fp4 ? 0.5F : 1;
    const bool divides = exact_ && matrix.scale_divisor != 1;
    widen(blocks, matrix.scale_factor * half / (divides ? 1 : matrix.scale_divisor));
    for (int64_t i = 0; divides && i < blocks; ++i) scratch_.scales[i] /= matrix.scale_divisor;
    if (matrix.zeros != nullptr) {
      zeros_.read(first_block, blocks, scratch_.words);
      const uint32_t middle = matrix.type == WeightType::int4 ? 0 : 128;
      for (int64_t i = 0; i < blocks; ++i) {
        scratch_.mins[i] = times(scratch_.scales[i], (scratch_.words[i >> 2] >> (i & 3) * 8 & 0xFF) - middle);
      }
    }
    // Backwards, so that no block's are overwritten before they are spread.
    for (int64_t block = blocks - 1, i = count / group - 1; matrix.block_columns != group && block >= 0; --block) {
      for (const int64_t start = (first_block + block) * matrix.block_columns - first; i >= 0 && i * group >= start;
           --i) {
        scratch_.scales[i] = scratch_.scales[block];
        if (matrix.zeros != nullptr) scratch_.mins[i] = scratch_.mins[block];
      }
    }
  }

  FULMEN_INLINE void widen(int64_t count, float factor) const {
    using enum ScaleType;
    switch (matrix_.scale_type) {
      case fp32: return widen_scales<fp32>(scratch_.words, count, factor, scratch_.scales);
      case fp16: return widen_scales<fp16>(scratch_.words, count, factor, scratch_.scales);
      case bf16: return widen_scales<bf16>(scratch_.words, count, factor, scratch_.scales);
      case e8m0:
        if (!exact_) return widen_scales<e8m0, false>(scratch_.words, count, factor, scratch_.scales);
        return widen_scales<e8m0>(scratch_.words, count, factor, scratch_.scales);
      case e4m3: return widen_scales<e4m3>(scratch_.words, count, factor, scratch_.scales);
    }
  }

  const WeightMatrix& matrix_;
  LaneScratch& scratch_;
  bool exact_;
  LaneRows codes_;
  LaneRows scales_;
  LaneRows zeros_;
};

/// A decoded chunk of one lane of rows: each group's codes, then its scale and its min.
inline constexpr int64_t kUnpackedVectors = kChunk / 16 * 6;

template <Coding Codes>
struct Unpacker {
  U32* next;

  FULMEN_INLINE void operator()(const U32 (&codes)[Codes.words], F32 scale, F32 min) {
    FULMEN_UNROLL for (int i = 0; i < Codes.words; ++i) next[i] = codes[i];
    next[Codes.words] = as<U32>(scale);
    if constexpr (Codes.has_min) next[Codes.words + 1] = as<U32>(min);
    next += Codes.words + 2;
  }
};

template <class Decoder>
[[gnu::noinline]] void unpack(const WeightLanes& lanes, int64_t first, int64_t count, Lookahead& ahead, U32* target) {
  Unpacker<Decoder::kCoding> take = {target};
  lanes.decode<Decoder>(first, count, ahead, take);
}

/// Writes rows of floats, by way of lanes.
struct FloatRows {
  static constexpr int64_t kScratchFloats = (sizeof(LaneScratch) + kUnpackedVectors * kVectorBytes) / 4;

  const WeightMatrix& matrix;
  int64_t first_row;
  int64_t rows;
  int64_t first;
  int64_t count;
  float* target;
  int64_t stride;
  float* scratch;
  bool is_tiled = false;  ///< whether the rows of a tile take turns, a vector at a time

  [[nodiscard]] float* start_of(int64_t row) const {
    const int64_t turn = is_tiled ? row % kWeightTile : 0;
    return target + (row - turn) * stride + turn * kLanes;
  }

  template <class Decoder>
  [[nodiscard]] bool with() const {
    write(Decoder::kCoding, unpack<Decoder>);
    return true;
  }

 private:
  [[gnu::noinline]] void write(Coding coding, decltype(&unpack<Q8Decoder>) unpack_lanes) const {
    auto* lane_scratch = reinterpret_cast<LaneScratch*>(scratch);
    auto* unpacked = reinterpret_cast<U32*>(lane_scratch + 1);
    // Signed bytes become unsigned ones, so that one loop serves all.
    const int bias = coding.largest == Coding::kWide ? 128 - coding.zero : 0;
    for (int64_t row = 0; row < rows; row += kLanes) {
      Lookahead ahead = {matrix.row(std::min(first_row + row + kLanes, matrix.rows)) +
                         weight_bytes(matrix.type, first) * kLanes};
      unpack_lanes({matrix, first_row + row, *lane_scratch, true}, first, count, ahead, unpacked);
      float* places[kLanes];
      FULMEN_UNROLL for (int lane = 0; lane < kLanes; ++lane) places[lane] = start_of(row + lane);
      const int64_t pitch = is_tiled ? kWeightTile : 1;
      for (int64_t column = 0; column < count; column += 16) {
        const U32* group = unpacked + (coding.words == 4 ? column / 16 : column / 32) * (coding.words + 2);
        const U32* codes = group + (coding.words == 4 ? 0 : column % 32 / 4);
        const F32 min = coding.has_min ? as<F32>(group[coding.words + 1]) : F32{};
        U32 values[16 / kLanes][kLanes];
        FULMEN_UNROLL for (int i = 0; i < 16; ++i) {
          const U32 code = coding.evens_first ? codes[i / 8 * 2 + i % 2] >> i % 8 / 2 * 8 : codes[i / 4] >> i % 4 * 8;
          const U32 level = ((code ^ bias) & 0xFF) - (coding.zero + bias);
          values[i / kLanes][i % kLanes] = as<U32>(times(as<F32>(group[coding.words]), level) - min);
        }
        FULMEN_UNROLL for (int64_t part = 0; part < 16 / kLanes; ++part) {
          transpose(values[part]);
          FULMEN_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            store(places[lane] + (column + part * kLanes) * pitch, values[part][lane]);
          }
        }
      }
    }
  }
};

}  // namespace fulmen::FULMEN_PATH
